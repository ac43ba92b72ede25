"""The JAX engine. No other package imports JAX."""
