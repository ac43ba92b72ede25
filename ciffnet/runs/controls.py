"""Whether a no-context control is its model's equal. A gain over any other says nothing about context."""

import shlex
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ciffnet.config import WITHOUT_CONTEXT, Config
from ciffnet.runs import folder
from ciffnet.runs.folder import Run, Start, describe_choice, existing
from ciffnet.runs.record_sets import RecordsInfo
from tfrecords_tools._support.errors import counted, listing

# These shape each update, and yet a resumed run may change them. Like `epochs`, they are compared by phase.
BATCHING = ("batch_size", "accumulate")
# The other settings that a resumed run may change only choose a threshold, or suit the hardware.
_FIXED_SETTINGS = [name for name in Config.names(resumable=False) if name not in WITHOUT_CONTEXT]


def is_equal(run: Run, fold: int, phase: int) -> bool:
    """Whether the run's control has trained this fold up to this phase, just as the run did."""
    control = existing(run.control)
    if control is None or not all(one.summary(fold, phase) for one in (run, control)):
        return False
    return not differences(run, control, fold, phase)


def differences(run: Run, control: Run, fold: int, last_phase: int) -> list[str]:
    """List how the control differs, as clauses about "it". Phases that it has not finished are skipped."""
    found = [*_in_settings(run, control), *_in_records(run, control)]
    finished = [phase for phase in run.phases[:last_phase] if control.summary(fold, phase)]
    if found or not finished:
        return found
    if control.uses_context({fold: finished[-1]}):
        found.append("it uses context too")
    found += _in_start(run, control, fold)
    # Phase 1 is a copy of the model's, unless both fine-tune other runs.
    for phase in finished if control.description.fine_tunes else finished[1:]:
        found += _in_training(run, control, fold, phase)
    return found


def _in_settings(run: Run, control: Run) -> Iterator[str]:
    for name in _FIXED_SETTINGS:
        ours, theirs = getattr(run.config, name), getattr(control.config, name)
        if ours != theirs:
            yield f"it has {name} = {theirs}, and the model {ours}"


def records_identity(config: Config, info: RecordsInfo) -> tuple[str, ...]:
    """Return digests of everything in the records that a model with these settings reads."""
    return info.fingerprint, info.details_fingerprint if config.reads_details else "", info.inputs_fingerprint


def _in_records(run: Run, control: Run) -> Iterator[str]:
    ours, theirs = run.description, control.description
    identity = partial(records_identity, run.config)
    if identity(ours.records) != identity(theirs.records):
        yield f"it was trained on other --records, {theirs.records.places[-1]}"
    if list(map(identity, ours.extras)) != list(map(identity, theirs.extras)):
        extras = listing(info.places[-1] for info in theirs.extras)
        yield f"it was trained with other --extra, {extras}" if extras else "it was trained without --extra"


def _in_start(run: Run, control: Run, fold: int) -> Iterator[str]:
    if control.description.fine_tunes:
        yield from _in_parents(run, control, fold)
        return
    ours, theirs = ((one.summary(fold, 1) or {}).get("weights_digest") for one in (run, control))
    if ours != theirs:
        yield "it did not start from the model's phase 1"
    elif run.description.fine_tunes and run.started_from(fold).phase > 1:
        yield f"it was not fine-tuned from the control of {run.description.fine_tunes}"


def _in_parents(run: Run, control: Run, fold: int) -> Iterator[str]:
    """A fine-tuned control must start from the control of the very model that the run started from."""
    ours, theirs = run.description.fine_tunes, control.description.fine_tunes or ""
    if not ours or Path(theirs) != Path(ours, run.control.name):
        yield f"it was fine-tuned from {theirs}, and the model from {ours or 'no other run'}"
        return
    parent, parents_control = existing(Path(ours)), existing(Path(theirs))
    if parent is None or parents_control is None:
        return  # The parent may be deleted, and `train --controls` checked its control at the time.
    start = _model_in(parent, run.started_from(fold))
    if start != _model_in(parents_control, control.started_from(fold)):
        yield f"it started from the control of another state of {ours} than the model did"
    elif start and not is_equal(parent, *start):
        yield f"it was fine-tuned from a control that is not the equal of {ours}"


def _model_in(parent: Run, start: Start) -> tuple[int, int] | None:
    """The fold and phase of `parent` that a fine-tuned fold took, or None if `parent` no longer has it."""
    summary = parent.summary(start.fold, start.phase) or {}
    return (start.fold, start.phase) if summary.get("weights_digest") == start.weights_digest else None


def _in_training(run: Run, control: Run, fold: int, phase: int) -> Iterator[str]:
    epochs = [_epochs_trained(one, fold, phase) for one in (run, control)]
    planned = [_epochs_set(one, fold, phase) for one in (run, control)]
    for verb, (ours, theirs) in ("was set to", planned), ("ran for", epochs):
        if ours != theirs:
            yield f"its phase {phase} {verb} {counted(theirs, 'epoch')}, and the model's {ours}"
            return
    if not epochs[0]:
        return
    for setting in BATCHING:
        yield from _in_batching(run, control, fold, phase, setting)
    if _cosine_was_stretched(run, phase) or _cosine_was_stretched(control, phase):
        rates = [one.history(fold, phase)["learning_rate"].to_numpy() for one in (run, control)]
        if not np.allclose(rates[0], rates[1], rtol=1e-3, atol=0):
            yield f"its phase {phase} had other learning rates, since epochs was raised within a cosine"


def _in_batching(run: Run, control: Run, fold: int, phase: int, setting: str) -> Iterator[str]:
    ours, theirs = (_values_by_epoch(one, fold, phase, setting) for one in (run, control))
    if ours is None or theirs is None:
        changed = run if ours is None else control
        values = listing(_values_ever(changed, setting), separator=" to ")
        path = changed.path / folder.DESCRIPTION
        yield f"{setting} was changed from {values} midway, and {path} does not tell in which epoch"
    elif ours != theirs:
        yield f"its phase {phase} had {setting} = {_in_words(theirs)}, and the model's {_in_words(ours)}"


def _epochs_set(run: Run, fold: int, phase: int) -> int:
    return int((run.summary(fold, phase) or {})["epochs"])


def _epochs_trained(run: Run, fold: int, phase: int) -> int:
    """Return the epochs that ran, which are fewer than were set if a callback stopped the phase."""
    return int((run.summary(fold, phase) or {})["epochs_trained"])


def _values_by_epoch(run: Run, fold: int, phase: int, setting: str) -> list[int] | None:
    """What one of BATCHING was in each epoch, or None if it was changed and nothing tells when."""
    if not any(change["setting"] == setting for change in run.description.changes):
        return [getattr(run.config, setting)] * _epochs_trained(run, fold, phase)
    history = run.history(fold, phase)
    if not len(history):
        return []
    if setting in history and history[setting].notna().all():
        return history[setting].astype(int).tolist()
    return None


def _values_ever(run: Run, setting: str) -> list[object]:
    """The values that a setting has had, in turn."""
    earlier = [change["from"] for change in run.description.changes if change["setting"] == setting]
    return [*earlier, getattr(run.config, setting)]


def _cosine_was_stretched(run: Run, phase: int) -> bool:
    """Whether the phase's epochs were raised midway. That changes a cosine schedule's learning rates."""
    if run.config.schedule != "cosine":
        return False
    changes = [change for change in run.description.changes if change["setting"] == "epochs"]
    return any(0 < change["from"][phase - 1] != change["to"][phase - 1] for change in changes)


def _in_words(by_epoch: list[int]) -> str:
    """Describe a value by epoch, such as "32", or "32, then 8 from epoch 3"."""
    words = str(by_epoch[0])
    for epoch in range(1, len(by_epoch)):
        if by_epoch[epoch] != by_epoch[epoch - 1]:
            words += f", then {by_epoch[epoch]} from epoch {epoch + 1}"
    return words


class MissingControl(NamedTuple):
    """Why a run has no control to be judged against, and the commands that give it one."""

    reason: str  # a clause
    hint: str  # a sentence
    is_unequal: bool  # There is a control, but not a fair one.


def lack_of_control(run: Run, chosen: Mapping[int, int]) -> MissingControl | None:
    """Explain what is lacking, or return None if the control is the equal of each of the chosen models."""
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
        reason = f"there is no control without context for {describe_choice(lacking)}"
    return MissingControl(reason, _hint(run, chosen, remove_first=bool(faults)), bool(faults))


def _hint(run: Run, chosen: Mapping[int, int], remove_first: bool) -> str:
    path = shlex.quote(str(run.path))
    flags = _flags_that_repeat(run, chosen)
    if flags is not None:
        commands = _commands(f"--run {path} --controls{flags}", run, chosen)
        return f"Remove {run.control}, and run {commands}." if remove_first else f"Run {commands}."
    why = "No control can repeat this model's training, since something was changed or stopped midway."
    if run.description.fine_tunes:
        return f"{why} Fine-tune again in a new --run, with --controls, and change nothing midway."
    commands = _commands(f"--run NEW --init-from {path} --controls", run, chosen)
    return f"{why} Keep its phase 1, and train both afresh from there: {commands}."


def _commands(arguments: str, run: Run, chosen: Mapping[int, int]) -> str:
    """Return the commands that train the chosen models' controls alone, since the rest may take days."""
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
        trains_first = run.description.fine_tunes and run.started_from(fold).phase > 1
        trained += [(fold, phase) for phase in range(1 if trains_first else 2, last + 1)]
    for fold, phase in trained:
        was_stopped = _epochs_trained(run, fold, phase) != _epochs_set(run, fold, phase)
        if was_stopped or _cosine_was_stretched(run, phase):
            return None
    flags = ""
    for setting in BATCHING:
        values: set[int] = set()
        for fold, phase in trained:
            by_epoch = _values_by_epoch(run, fold, phase, setting)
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
    start = _model_in(parent, run.started_from(fold))
    return start is None or start[1] != parent.last_phase(start[0])
