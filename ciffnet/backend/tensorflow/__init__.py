"""All that imports TensorFlow, but for `api.dataset` and the SavedModel's graph."""
