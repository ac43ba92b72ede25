"""Is the verdict right where the truth is known?"""

from pathlib import Path
from typing import Annotated

from typer import Option

from ciffnet import api
from ciffnet.data.synthetic import Scenario
from experiments.cohort import cohort
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import say

RIGHT: dict[Scenario, set[str]] = {
    "context": {"helps"},
    "noise": {"no evidence", "hurts"},
    "count": {"count", "no evidence"},  # It is the second if the model has not learnt to count.
}


def verdicts(out: Annotated[Path, Option(help="The folder to work in.")], seed: int = 0) -> None:
    """Train on three generated cohorts: context matters, it is noise, or only the count matters."""
    found = {}
    for scenario in RIGHT:
        records, run = out / scenario / "records", out / scenario / "run"
        cohort(records, scenario, seed=seed)
        api.train(records, run, config="synthetic", controls=True)
        found[scenario] = api.evaluate(run)["verdict"]
    for scenario, verdict in found.items():
        say(f"{scenario}: {verdict['sentence']}")
    if wrong := [scenario for scenario, verdict in found.items() if verdict["answer"] not in RIGHT[scenario]]:
        raise api.RunError(f"The verdict is wrong on: {', '.join(wrong)}.")


if __name__ == "__main__":
    run_command(verdicts)
