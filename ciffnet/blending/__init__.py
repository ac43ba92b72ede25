"""Many models' scores to one."""
