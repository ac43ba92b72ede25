"""Kill training at random moments, and compare the result with an unbroken run's."""

import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
from typer import Option

from ciffnet import api
from ciffnet.data.synthetic import generate
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import RunError
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.program import run_command
from tfrecords_tools._support.terminal import say

PHASES = (1, 2, 3)
TOLERANCE = 1e-5
# Everything that has state to lose: a warm-up, dropout, and a schedule that acts often.
_SETTINGS = ("width=16", "warmup_epochs=1", "dropout=0.1", "plateau_patience=1", "monitor=fold")


def _start(records: Path, run: Path, epochs: int) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "ciffnet.train", "--records", str(records), "--run", str(run)]
    command += ["--fold", "0", "--backbone", "tiny", "--epochs", f"{epochs},{epochs},{epochs}"]
    command += [f"--set={setting}" for setting in _SETTINGS]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def _finish(process: subprocess.Popen[str]) -> None:
    log = process.communicate()[1]
    if process.returncode:
        raise RunError(f"Training failed:\n{log}")


def _kill_after(
    process: subprocess.Popen[str], moment: tuple[int, int], reference: Run, fraction: float
) -> int:
    """Wait until the log reaches (phase, epoch), then for `fraction` of an epoch. Return the phase."""
    at, started = (1, 0), False
    for line in process.stderr or ():
        started |= line.startswith("Running on")
        if match := re.search(r"phase (\d)(?: epoch|: resuming after epoch) (\d+)", line):
            at = int(match[1]), int(match[2])
        elif match := re.search(r"phase (\d) is (?:already )?done", line):
            at = int(match[1]) + 1, 0
        if started and moment <= at < (4, 0):
            seconds = reference.history(0, at[0])["seconds"]
            time.sleep(fraction * (seconds.median() if " epoch " in line and "/" in line else seconds[0]))
            process.kill()
            process.communicate()
            logger.info(f"Killed in phase {at[0]}, after epoch {at[1]}.")
            return at[0]
    _finish(process)
    raise RunError("Training ended before all the kills. Give it more --epochs.")


def survive(folder: Path, kills: int, epochs: int, patients: int, seed: int) -> tuple[float, list[int]]:
    """Return the largest difference in any score, loss or learning rate, and the phase of each kill."""
    records, rng = folder / "records", np.random.default_rng(seed)
    table = generate(folder, patients)
    api.prepare(folder / "images", table, records, size=32, folds=2)
    _finish(_start(records, folder / "unbroken", epochs))
    unbroken = Run(folder / "unbroken")
    phases = [PHASES[n * len(PHASES) // kills] for n in range(kills)]
    # The last epoch of phase 3 is left out, so that there is always work to interrupt.
    moments = sorted((phase, int(rng.integers(epochs + 1 if phase < 3 else epochs - 1))) for phase in phases)
    killed_in = [
        _kill_after(_start(records, folder / "broken", epochs), at, unbroken, rng.random()) for at in moments
    ]
    _finish(_start(records, folder / "broken", epochs))
    broken, watched = Run(folder / "broken"), ["loss", "val_loss", "learning_rate"]
    pairs = [(unbroken.predictions(n)["target"], broken.predictions(n)["target"]) for n in PHASES]
    pairs += [(unbroken.history(0, n)[watched], broken.history(0, n)[watched]) for n in PHASES]
    return max(float(np.abs(a.to_numpy() - b.to_numpy()).max()) for a, b in pairs), killed_in


def faults(
    kills: Annotated[int, Option(min=1)] = 20, epochs: Annotated[int, Option(min=2)] = 10, seed: int = 0
) -> None:
    """Send SIGKILL to `ciffnet train` at random moments of all three phases, and start it again each time."""
    with TemporaryDirectory() as folder:
        difference, killed_in = survive(Path(folder), kills, epochs, 100, seed)
    say(
        f"Kills by phase: {[killed_in.count(n) for n in PHASES]}. "
        f"Largest difference from an unbroken run: {difference:g}."
    )
    if difference > TOLERANCE:
        raise RunError(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    run_command(faults)
