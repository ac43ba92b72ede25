"""Training. `phases.py` lists the phases, `trainer.py` runs one, and `step.py` makes each update."""
