from ciffnet.cli import run_alone

run_alone("blend", __name__)
