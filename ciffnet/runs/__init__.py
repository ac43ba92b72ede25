"""A run's folder: its description, weights and results, and how it is opened and resumed."""
