from ciffnet.cli import run_alone

run_alone("baselines", __name__)
