from ciffnet.cli import run_alone

run_alone("predict", __name__)
