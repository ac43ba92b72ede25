"""Submissions and exported models."""
