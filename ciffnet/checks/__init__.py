"""Checks of new data against a run's training data: leakage, drift and image quality."""
