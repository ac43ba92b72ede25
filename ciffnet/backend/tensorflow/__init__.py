"""The TensorFlow engine: MirroredStrategy on GPUs or CPUs, on one machine or several."""
