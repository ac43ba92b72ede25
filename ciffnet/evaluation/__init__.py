"""Statistics alone: frames in, figures out."""
