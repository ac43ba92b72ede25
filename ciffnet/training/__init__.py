"""The loop and the distributed step, which train any stage of any architecture."""
