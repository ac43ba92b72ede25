from ciffnet.cli import run_alone

run_alone("compare", __name__)
