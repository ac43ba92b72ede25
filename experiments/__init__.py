"""The scripts that reproduce the figures of docs/results.md. Run each as `python -m experiments.NAME`.

- `tables`: the CIFF-Net paper's tables, with the help of `study` and `published`.
- `public_scores`: whether context adds to public models' scores on all of ISIC 2020.
- `coverage`, `false_verdicts` and `retraining`: whether the intervals and the verdicts are right.
- `copies` and `image_check`: what the checks for copies, drift and image quality find.
- `faults`: whether training that was killed resumes exactly.
- `benchmark`, `accelerator` and `scale`: speed and memory.
- `settings_table`: the table of settings in docs/reference.md.
"""

from ciffnet.backend import process

process.take_over()  # Each experiment is a command, and is measured as the commands run.
