"""All that imports JAX."""
