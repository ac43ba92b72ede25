"""The three phases, the distributed step and checkpoints."""
