"""Records to batches: patient groups, augmentation and caches."""
