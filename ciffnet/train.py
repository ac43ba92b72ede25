from ciffnet.cli import run_alone

run_alone("train", __name__)
