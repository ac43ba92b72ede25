"""Scoring, ensembling, submissions and SavedModels."""
