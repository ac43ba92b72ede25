"""Computes every figure about a model's scores. `reporting` renders them.

`results` gathers what `evaluate` returns, `comparison` what `compare` returns, and `blending` what `blend`
returns. They read their inputs through `score_files`, `run_scores` and `model_scores`.
"""
