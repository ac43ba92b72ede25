"""Devices, the memory plan, and the way from images to features and scores on TensorFlow."""
