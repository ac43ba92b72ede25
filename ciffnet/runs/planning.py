"""The run that a request comes to, or the reason why it does not fit the one that exists.

Nothing here writes. It needs Keras, for the architectures, so choose the engine before importing it.
"""

from collections.abc import Sequence
from datetime import UTC, datetime

from ciffnet.config import Config, check_backbone
from ciffnet.data.sources import source_of
from ciffnet.models import architectures
from ciffnet.runs import fine_tuning, folder, inputs
from ciffnet.runs.folder import Description, Run
from ciffnet.runs.records_note import RecordsNote
from ciffnet.runs.request import Request, existing
from tfrecords_tools._support.errors import InputError, listing


def inherited_settings(config: Config) -> list[str]:
    """Those that a run shares with the one whose first phase it starts from."""
    return architectures.stages_of(config)[0].settings(config)


def plan(request: Request, bound: bool) -> Run:
    """If `bound`, the run that exists has results or is at work, and so may change only what is resumable."""
    old = existing(request.path)
    resumed = old if old and (bound or request.agrees_with(old)) else request.origin
    config = _config(request, resumed, bound)
    earlier = request.origin or request.parent
    columns = inputs.columns_for(config, request.records, old if bound and old else earlier)
    described = Description(
        config=config,
        records=RecordsNote.of(request.records, request.path, columns),
        extras=[RecordsNote.of(extra, request.path, columns) for extra in request.extras],
        inputs=columns,
        init_from=str(request.origin.path) if request.origin else None,
        fine_tunes=str(request.parent.path.resolve()) if request.parent else None,
        ancestors=_ancestors(request, resumed),
    )
    for run in old if bound else None, request.origin:
        if run and _input_values(run.description) != _input_values(described):
            raise InputError(
                f"{run.path} was trained on other values in the columns of inputs than --records or --extra "
                "now have. Use its own records, or start a new --run from the beginning."
            )
    if old and bound:
        _refuse_other_start(old, request)
        described = _continuing(old, described)
    elif not earlier and request.records.manifest.size:
        check_backbone(config)
    extras = len(request.extras)
    if config.extra_weights and len(config.extra_weights) != extras:
        raise InputError(f"extra_weights has {len(config.extra_weights)} values for {extras} --extra.")
    most = 0.99 if config.imbalance == "oversample" else 0.9999
    if not (bound or 0.0001 <= config.positive_share <= most):
        raise InputError(f"positive_share must be from 0.0001 to {most}, not {config.positive_share}.")
    return Run(request.path, described)


def _config(request: Request, resumed: Run | None, bound: bool) -> Config:
    """The request's settings over those of the run that it resumes or fine-tunes, or over the defaults."""
    base, origin, parent = resumed.config if resumed else None, request.origin, request.parent
    if parent and not (resumed and (bound or resumed.description.fine_tunes)):
        base = fine_tuning.starting_config(parent)
    config = source_of(request.records).configure(request.records, base, request.settings)
    config = architectures.find(config.architecture).with_defaults(config)
    config = inputs.spelt_out(config, request.records)
    if parent:
        _refuse_differences(parent, config, Config.structure(), "A run shares these with its --fine-tune.")
    if origin:
        advice = "A run shares these with its --init-from."
        _refuse_differences(origin, config, inherited_settings(config), advice)
        for key in "epochs", "learning_rates":  # Phase 1 is the origin's, whatever was asked for it.
            config = config.updated({key: (getattr(origin.config, key)[0], *getattr(config, key)[1:])})
    return config


def _ancestors(request: Request, resumed: Run | None) -> list[RecordsNote]:
    """The other records that a run's weights have been trained on."""
    notes = []
    if resumed:
        notes += [one.moved(resumed.path, request.path) for one in resumed.description.ancestors]
    if parent := request.parent:
        known = parent.description
        theirs = known.records, *known.extras, *known.ancestors
        notes += [one.moved(parent.path, request.path) for one in theirs]
    return list({one.fingerprint: one for one in notes}.values())


def _refuse_other_start(run: Run, request: Request) -> None:
    """A run that has results takes only more of the first phase that it started from, or that extended."""
    if origin := request.origin:
        own_phases = (_has_first_phase_of(run, origin, fold) for fold in run.folds)
        if not (run.description.init_from and all(own_phases)):
            raise InputError(
                f"{run.path} already has results that did not start from {origin.path}, and "
                "--init-from would mix the two models. Choose a new --run."
            )
    if request.parent and not run.description.fine_tunes:
        raise InputError(
            f"{run.path} already has results that did not start from {request.parent.path}. "
            "Choose a new --run."
        )


def _has_first_phase_of(run: Run, origin: Run, fold: int) -> bool:
    """Whether a fold's phase 1, if it has one, is the origin's present one or one that it superseded."""
    ours, theirs = run.summary(fold, 1), origin.fold(fold).glob(f"**/phase1/{folder.SUMMARY}")
    return not ours or any(ours["weights_digest"] in path.read_text() for path in theirs)


def _continuing(old: Run, asked: Description) -> Description:
    advice = "Start a new --run; with --init-from it can keep this one's phase 1."
    _refuse_differences(old, asked.config, Config.names(resumable=False), advice)
    if _fingerprints(old.description) != _fingerprints(asked):
        raise InputError(f"{old.path} is being trained on other --records or --extra.")
    for phase, epochs in zip(old.phases, asked.config.epochs, strict=True):
        done = max((old.summary(fold, phase) or {"epochs": 0})["epochs"] for fold in old.folds)
        if epochs < done:
            raise InputError(f"{old.path} has trained {done} epochs of phase {phase}, not {epochs}. {advice}")
    before, after = old.config.model_dump(), asked.config.model_dump()
    when = datetime.now(UTC).isoformat(timespec="seconds")
    changes = [
        {"setting": key, "from": before[key], "to": after[key], "at": when}
        for key in after
        if before[key] != after[key]
    ]
    kept = {"init_from": old.description.init_from, "changes": old.description.changes + changes}
    kept["fine_tunes"] = asked.fine_tunes or old.description.fine_tunes
    return asked.model_copy(update=kept | {"ciffnet_version": old.description.ciffnet_version})


def _input_values(description: Description) -> list[str]:
    notes = description.records, *description.extras
    return [one.inputs_fingerprint for one in notes] if description.inputs else []


def _fingerprints(description: Description) -> list[str]:
    """Of all that the run reads from its record sets."""
    config, notes = description.config, (description.records, *description.extras)
    if config.metadata or any(stage.needs or stage.segment for stage in architectures.stages_of(config)):
        return [one.fingerprint + one.details_fingerprint for one in notes]
    return [one.fingerprint for one in notes]


def _refuse_differences(run: Run, config: Config, keys: Sequence[str], advice: str) -> None:
    pairs = {key: (getattr(run.config, key), getattr(config, key)) for key in keys}
    differences = [
        f"{key} = {ours!r}, not {asked!r}" for key, (ours, asked) in pairs.items() if ours != asked
    ]
    if differences:
        raise InputError(f"{run.path} has {listing(differences, 20, '; ')}. {advice}")
