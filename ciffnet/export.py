from ciffnet.cli import run_alone

run_alone("export", __name__)
