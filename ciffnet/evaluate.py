from ciffnet.cli import run_alone

run_alone("evaluate", __name__)
