"""Submissions and SavedModels."""
