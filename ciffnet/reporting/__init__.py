"""Evaluations of runs and score files, as terminal tables, plots and HTML."""
