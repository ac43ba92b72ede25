"""`python -m ciffnet`: the `ciffnet` program."""

from ciffnet.cli import main

main()
