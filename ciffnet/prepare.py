from ciffnet.cli import run_alone

run_alone("prepare", __name__)
