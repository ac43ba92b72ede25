"""Metrics, intervals, controls and the report. Nothing here imports TensorFlow."""
