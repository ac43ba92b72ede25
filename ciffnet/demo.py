from ciffnet.cli import run_alone

run_alone("demo", __name__)
