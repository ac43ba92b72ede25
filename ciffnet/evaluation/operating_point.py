"""A run's calibration and threshold, which come from its out-of-fold scores and are stored with it."""

import json
from collections.abc import Mapping

from ciffnet.evaluation.risk import Calibration, check_shares
from ciffnet.runs.folder import Run
from ciffnet_support.atomic import write_json
from ciffnet_support.errors import InputError, counted


def calibration_at(
    run: Run, chosen: Mapping[int, int], sensitivity: float | None = None, prevalence: float | None = None
) -> Calibration | None:
    """The stored one if it is of these very models and this sensitivity, and else one that is fitted now."""
    check_shares(sensitivity, prevalence)
    wanted = sensitivity or run.config.sensitivity
    try:
        stored = json.loads(run.calibration.read_bytes()) if run.calibration.exists() else {}
        if stored and stored.pop("folds") == run.describe(chosen) and stored["sensitivity"] == wanted:
            return Calibration(**stored).at(prevalence)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{run.calibration} is damaged. Remove it, and it is fitted again.") from None
    if not (fitted := _fit(run, chosen, wanted)) and (sensitivity or prevalence):
        raise InputError(f"{run.path} gives no risks, since its held-out images are all of one class.")
    return fitted.at(prevalence) if fitted else None


def _fit(run: Run, chosen: Mapping[int, int], sensitivity: float) -> Calibration | None:
    return Calibration.fit(run.out_of_fold(chosen).rename(columns={"target": "score"}), sensitivity)


def store_calibration(run: Run) -> None:
    """For the models that `predict` and `export` use by default."""
    if not any(run.scores(fold, run.last_phase(fold)) for fold in run.folds):
        return
    chosen = run.trained()
    if fitted := _fit(run, chosen, run.config.sensitivity):
        write_json(run.calibration, fitted._asdict() | {"folds": run.describe(chosen)})


def in_words(calibration: Calibration) -> str:
    return (
        f"Risks hold where {calibration.prevalence:.2%} of lesions are positive. Scores from "
        f"{calibration.threshold:.4g} up are flagged, which found at least "
        f"{calibration.sensitivity:.0%} of the run's {counted(calibration.positives, 'held-out positive')}."
    )
