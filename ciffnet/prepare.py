from ciffnet.cli import run_alone

if __name__ == "__main__":
    run_alone("prepare")
