"""The papers' tables, the fault script and the benchmarks. Run each as `python -m experiments.NAME`."""
