"""Records to batches: splits, patient groups, augmentation and the feature cache."""
