"""The JAX engine: one mesh of GPUs, TPU cores or CPUs on one machine, with whole steps compiled."""
