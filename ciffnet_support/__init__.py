"""Errors, atomic files, progress and signals. It knows nothing of lesions."""
