"""Why a run has no control to be judged against, and the commands that give it one."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ciffnet.runs import course
from ciffnet.runs.control_equality import differences, is_equal
from ciffnet.runs.folder import Run, describe_choice
from ciffnet.runs.request import existing
from ciffnet_support.errors import listing


class Lack(NamedTuple):
    reason: str  # a clause
    cure: str  # a sentence
    is_unequal: bool  # There is a control, but not a fair one.


def lack_of_control(run: Run, chosen: Mapping[int, int]) -> Lack | None:
    """None if the control is the equal of each of the chosen models."""
    lacking = {fold: phase for fold, phase in chosen.items() if not is_equal(run, fold, phase)}
    if not lacking:
        return None
    faults: list[str] = []
    if control := existing(run.control):
        for fold, phase in lacking.items():
            faults += [fault for fault in differences(run, control, fold, phase) if fault not in faults]
    if faults:
        reason = f"the control in {run.control} is not the model's equal: {listing(faults, 5, '; ')}"
    else:
        reason = f"there is no no-context control for {describe_choice(lacking)}"
    return Lack(reason, _cure(run, chosen, must_go=bool(faults)), bool(faults))


def _cure(run: Run, chosen: Mapping[int, int], must_go: bool) -> str:
    path = shlex.quote(str(run.path))
    flags = _flags_that_repeat(run, chosen)
    if flags is not None:
        commands = _commands(f"--run {path} --controls{flags}", run, chosen)
        return f"Remove {run.control}, and run {commands}." if must_go else f"Run {commands}."
    why = "No control can repeat this model's training, since something was changed or stopped midway."
    if run.description.fine_tunes:
        return f"{why} Fine-tune again in a new --run, with --controls, and let it run as it is set."
    commands = _commands(f"--run NEW --init-from {path} --controls", run, chosen)
    return f"{why} Keep its phase 1, and train both afresh from there: {commands}."


def _commands(arguments: str, run: Run, chosen: Mapping[int, int]) -> str:
    """Those that train the chosen models' controls and no more, since the rest may take days."""
    last = max(chosen.values())
    if last < run.phases[-1]:
        arguments += f" --phase {last}"
    if len(chosen) == len(run.folds):
        return f"`ciffnet train {arguments}`"
    return " and ".join(f"`ciffnet train {arguments} --fold {fold}`" for fold in chosen)


def _flags_that_repeat(run: Run, chosen: Mapping[int, int]) -> str | None:
    """The flags with which a new control would train as the model did, or None if there are none."""
    if any(_has_lost_its_start(run, fold) for fold in chosen):
        return None
    trained = []
    for fold, last in chosen.items():
        # A control copies phase 1, unless it has a parent of its own to fine-tune.
        trains_first = run.description.fine_tunes and course.inherits_later_parts(run, fold)
        trained += [(fold, phase) for phase in range(1 if trains_first else 2, last + 1)]
    for fold, phase in trained:
        was_stopped = course.epochs_trained(run, fold, phase) != course.epochs_set(run, fold, phase)
        if was_stopped or course.cosine_was_stretched(run, phase):
            return None
    flags = ""
    for setting in course.BATCHING:
        values: set[int] = set()
        for fold, phase in trained:
            by_epoch = course.values_by_epoch(run, fold, phase, setting)
            if by_epoch is None:
                return None
            values.update(by_epoch)
        if len(values) > 1:
            return None
        if values - {getattr(run.config, setting)}:
            flags += f" --set {setting}={values.pop()}"
    return flags


def _has_lost_its_start(run: Run, fold: int) -> bool:
    """Whether the run that it fine-tunes has trained on since, so that a control would start further on."""
    parent = existing(Path(run.description.fine_tunes)) if run.description.fine_tunes else None
    if parent is None:
        return False
    start = course.started_from(run, fold, parent)
    return start is None or start[1] != parent.last_phase(start[0])
