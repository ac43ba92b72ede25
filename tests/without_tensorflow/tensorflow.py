"""With this folder on PYTHONPATH, a process cannot import TensorFlow."""

raise ModuleNotFoundError("No module named 'tensorflow'", name="tensorflow")
