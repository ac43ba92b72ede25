"""Results as tables of text, which the terminal, the HTML pages and a paper's files all show."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ciffnet.evaluation.comparison import WITHIN
from ciffnet.evaluation.controls import NAMES
from ciffnet.evaluation.formatting import bounded, decimals, decimals_for, gain_column, shown
from ciffnet.evaluation.metrics import MEASURES
from ciffnet.evaluation.subgroups import BAND_WORDS
from ciffnet.evaluation.sweeps import contrast_values
from tfrecords_tools._support.errors import counted

Result = dict[str, Any]
THRESHOLD_METRICS = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "flagged_per_positive": "lesions flagged per positive found",
}
CALIBRATION_LINE = {
    "calibration_intercept": "calibration intercept",
    "calibration_slope": "calibration slope",
}
_TOO_FEW = "too few"


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]
    title: str


def evaluation_tables(result: Result) -> dict[str, Table]:
    """Build, by name, each table for which the result of `evaluate` has the figures."""
    digits = decimals_for(result["positives"], result["images"])
    found = {
        "seeds": _seeds(result, digits),
        "controls": controls_table(result),
        "cohorts": _cohorts(result.get("cohorts", {})),
        "measures": _measures(result),
        "thresholds": _thresholds(result, digits),
        "at_threshold": _with_intervals(
            result["at_sensitivity"], THRESHOLD_METRICS, "At the chosen threshold"
        ),
        "calibration": _calibration(result),
        "calibration_line": _with_intervals(
            result["risk"],
            CALIBRATION_LINE,
            "Calibration of the risks. The ideal intercept is 0, and the ideal slope 1.",
        ),
        **subgroup_tables(result["breakdown"]),
        "ranks": _ranks(result["within_patient"]),
    }
    if "models" in result:
        found["models"] = auc_table(result["models"], result["repeated_models"], digits, "Out-of-fold AUC")
        found["phase_1_fit"] = _phase_1_fit(result["phase_1_fit"], digits)
        found["segmentation"] = dice_table(result["segmentation"])
    found["context_sizes"] = _context_sizes(result.get("context_sizes", []))
    return {name: table for name, table in found.items() if table.rows}


def _measures(result: Result) -> Table:
    by_name = {f"fold {fold}": figures for fold, figures in result["folds"].items()} | {"pooled": result}
    rows = []
    for name, figures in by_name.items():
        measures = [bounded(figures, measure) for measure in MEASURES]
        rows.append([name, figures["images"], figures["positives"], *measures])
    header = ["", "images", "positives", "AUC", "average precision", "partial AUC"]
    title = "Discrimination, with 95% intervals. Partial AUC is the area above 80% sensitivity, at most 0.2."
    return Table(header, rows, title)


def seed_count(result: Result) -> int:
    return len(result["seeds"]["aucs"]) if "seeds" in result else 1


def _seeds(result: Result, digits: int) -> Table:
    rows: list[list[Any]] = []
    if seed_count(result) > 1:
        seeds = result["seeds"]
        for name, seed, auc in zip(seeds["runs"], seeds["values"], seeds["aucs"], strict=True):
            rows.append([name, seed, shown(auc, digits + 1)])
        rows += [[name, "", shown(seeds[name], digits + 1)] for name in ("mean", "sd")]
    return Table(["run", "seed", "pooled AUC"], rows, "Seeds")


def group_name(column: str, group: str | None = None) -> str:
    """A column's name, or that of one of its groups, for a reader. Users' own names stay as they are."""
    if group is None:
        return "lesions per patient" if column == "lesion_count" else column
    return BAND_WORDS.get((column, group), group)


def subgroup_tables(breakdown: Result, keep_all: bool = False) -> dict[str, Table]:
    """Without `keep_all`, a column with one group is left out, since it only repeats the pooled figures."""
    groups = {
        f"{group_name(column)}: {group_name(column, group)}": figures
        for column, own in breakdown.items()
        if keep_all or len(own) > 1
        for group, figures in own.items()
    }

    gains = dict(zip(groups, gain_column(list(groups.values())), strict=True))

    def table(counts: list[str], measures: Mapping[str, str], title: str) -> Table:
        known = {key: words for key, words in measures.items() if any(key in one for one in groups.values())}
        rows = [
            [
                name,
                *(f"{figures[count]:,}" for count in counts),
                *(_of_subgroup(figures, key, gains[name]) for key in known),
            ]
            for name, figures in groups.items()
        ]
        if any(figures["note"] for figures in groups.values()):
            title += f" A figure from {_TOO_FEW} patients has no interval."
        return Table(["group", *counts, *known.values()], rows if known else [], title)

    ranking = {"auc": "AUC", "gain": "gain from context"}
    at_threshold = {"sensitivity": "sensitivity", "specificity": "specificity", **CALIBRATION_LINE}
    return {
        "breakdown": table(
            ["images", "patients", "positives"],
            ranking,
            "Subgroups, with 95% intervals that are not adjusted for multiple comparisons.",
        ),
        "threshold_by_group": table(
            [], at_threshold, "Subgroups, using the overall threshold and calibration."
        ),
    }


def _of_subgroup(figures: Result, key: str, gain: str) -> str:
    if figures[key] is None:
        return "undefined"
    cell = gain if key == "gain" else bounded(figures, key)
    return cell if figures[f"{key}_ci"] else f"{cell} ({_TOO_FEW})"


def _phase_1_fit(aucs: Result, digits: int) -> Table:
    rows = []
    if any(aucs.values()):
        rows.append([shown(aucs["training_auc"], digits), shown(aucs["held_out_auc"], digits)])
    title = (
        "Phase 1's mean AUC over folds. If it is far higher on its training images, phase 1 has overfitted."
    )
    return Table(["on its training images", "held out"], rows, title)


def _context_sizes(sizes: list[Result]) -> Table:
    rows = [[one["images"], bounded(one)] for one in sizes]
    return Table(["context images, at most", "AUC"], rows, "AUC by the amount of context")


def controls_table(result: Result) -> Table:
    title = "Controls, with paired 95% intervals."
    headings = {"auc": "AUC"}
    if len(result["folds"]) > 1:
        title += " Gains are within folds."
        headings = {"auc": "pooled AUC", WITHIN: "within folds"}
    if "model_plus_metadata" in result["controls"]:
        title += " In the rows with metadata, both models also get lesion count, age, sex and site."
    rows = []
    controls = result["controls"]
    for (name, one), gain in zip(controls.items(), gain_column(list(controls.values())), strict=True):
        aucs = [bounded(one, key) for key in headings]
        rows.append([NAMES.get(name, name), *aucs, "" if name == one["gain_of"] else gain])
    return Table(["", *headings.values(), "the model's gain over it"], rows, title)


def _thresholds(result: Result, digits: int) -> Table:
    points = {"0.5": result["at_half"]}
    if chosen := result["at_sensitivity"]:
        low, high = min(chosen["thresholds"]), max(chosen["thresholds"])
        span = f"{low:.3g} to {high:.3g}" if high > low else f"{low:.3g}"
        points[f"chosen on other folds for {chosen['wanted']:.0%} sensitivity ({span})"] = chosen
    measures = ["accuracy", "sensitivity", "specificity"]
    rows = []
    for name, point in points.items():
        if point:
            rows.append([name, *(_without_interval(point, measure, digits) for measure in measures)])
    return Table(["threshold", *measures], rows, "Classification at a threshold")


def _without_interval(figures: Result, name: str, digits: int) -> str:
    """Format a figure with the decimals that its interval supports, or with `digits` if it has none."""
    bounds = figures.get(f"{name}_ci")
    return shown(figures[name], decimals(bounds) if bounds else digits)


def dice_table(found: list[Result]) -> Table:
    rows = [[f"phase {one['phase']}", one["fold"], one["masks"], shown(one["dice"])] for one in found]
    return Table(["segmenter", "fold", "held-out masks", "mean Dice"], rows, "Segmentation")


def _with_intervals(figures: Result | None, names: Mapping[str, str], title: str) -> Table:
    rows = [[words, bounded(figures, name)] for name, words in names.items()] if figures else []
    return Table(["", "with its 95% interval"], rows, title)


def _calibration(result: Result) -> Table:
    figures, risks = result["calibration"], result["risk"]
    # All these are about as uncertain as the prevalence, so its binomial interval sets the digits.
    prevalence = result["positives"] / result["images"]
    half_width = 2 * math.sqrt(prevalence * (1 - prevalence) / result["images"])
    digits = decimals([prevalence - half_width, prevalence + half_width])
    rows = []
    if figures:
        rows.append(
            ["the scores", *(shown(figures[name], digits) for name in ("mean_score", "brier", "ece"))]
        )
    if risks:
        words = "the run's risks" if "test" in result else "risks, calibrated on other patients"
        rows.append([words, *(shown(risks[name], digits) for name in ("mean_risk", "brier", "ece"))])
    if figures:
        brier = prevalence * (1 - prevalence)
        rows.append(["the prevalence alone", shown(prevalence, digits), shown(brier, digits), ""])
    return Table(["", "mean", "Brier", "calibration error"], rows, "Calibration")


def _cohorts(cohorts: Result) -> Table:
    rows = []
    for key in cohorts.get("run", ()):
        rows.append(
            [key.replace("_", " "), _cohort_cell(cohorts["run"][key]), _cohort_cell(cohorts["test"][key])]
        )
    return Table(["", "the run's, out of fold", "the test's"], rows, "The two cohorts: medians and quartiles")


def _cohort_cell(value: list[float] | float | int | None) -> str:
    """Quartiles, a share or a count as text."""
    if value is None:
        return "unknown"
    if isinstance(value, list):
        lower, median, upper = value
        return f"{median:.3g} ({lower:.3g} to {upper:.3g})"
    return f"{value:.1%}" if isinstance(value, float) else f"{value:,}"


def _ranks(ranks: Result) -> Table:
    names = {"first": "first", "top_three": "in the top three"} if ranks["compared"] else {}
    return Table(
        ["ranked", "share", "by chance"],
        [[words, shown(ranks[key], 2), shown(ranks[f"{key}_by_chance"], 2)] for key, words in names.items()],
        f"How each positive ranks among its patient's lesions ({counted(ranks['compared'], 'positive')})",
    )


def sample_size(result: Result) -> str:
    images, patients = counted(result["images"], "image"), counted(result["patients"], "patient")
    return f"{images} of {patients}, {result['positives']:,} positive"


def headline(result: Result) -> str:
    subject = result["name"]
    if "phase" in result:
        phase = result["phase"]
        while f"phase {phase}" in result.get("repeated_models", ()):
            phase -= 1
        subject = f"{'runs' if seed_count(result) > 1 else 'run'} '{subject}', phase {result['phase']}"
        if phase != result["phase"]:
            subject += f", which repeats phase {phase}"
    if "test" in result:
        subject += f", tested on {result['test']}"
    within = f" pooled, and {bounded(result, WITHIN)} within folds" if len(result["folds"]) > 1 else ""
    return f"AUC {bounded(result)}{within}, on {sample_size(result)} ({subject})."


def auc_table(aucs: Mapping[str, Result], repeated: Collection[str], digits: int, title: str) -> Table:
    """Tabulate several models' `fold_aucs`, except those of the phases that only repeat an earlier one."""
    aucs = {name: model for name, model in aucs.items() if name not in repeated}
    folds = sorted({fold for model in aucs.values() for fold in model["folds"]})
    rows = []
    for name, model in aucs.items():
        by_fold = [shown(model["folds"][fold], digits) if fold in model["folds"] else "-" for fold in folds]
        deviation = "-" if model["sd"] is None else shown(model["sd"], digits)
        rows.append([name, *by_fold, shown(model["mean"], digits), deviation, shown(model["pooled"], digits)])
    return Table(["model", *(f"fold {fold}" for fold in folds), "mean", "sd", "pooled"], rows, title)


def gains_table(models: list[Result], title: str) -> Table:
    rows = []
    for one, gain in zip(models, gain_column(models), strict=True):
        within = shown(one[WITHIN], decimals(one[f"{WITHIN}_ci"]))
        rows.append([one["name"], bounded(one), bounded(one, "pauc"), within, gain])
    rows[0][-1] = ""  # The first has no gain over itself.
    header = ["", "pooled AUC", "partial AUC", "within folds", "gain over the first row"]
    return Table(header, rows, f"{title}, with 95% intervals")


def comparison_tables(result: Result) -> list[Table]:
    """Build the tables of the result of `compare`."""
    models, recipes = result["models"], result["recipes"]
    found = [gains_table(models, sample_size(result))]
    if len(recipes) < len(models):
        found.insert(0, gains_table(recipes, "Each recipe's mean over its seeds"))

    runs = [one for one in models if one["settings"]]
    if runs:
        rows = [
            [key, *contrast_values([one["settings"][key] for one in runs])] for key in runs[0]["settings"]
        ]
        header = ["setting", *(one["name"] for one in runs)]
        found.append(Table(header, rows, "The settings in which the runs differ"))

    rows = []
    for index, model in enumerate(models):
        correlations = [shown(value, 2) for value in result["rank_correlation"][index]]
        rows.append([f"{index + 1}. {model['name']}", *correlations])
    header = ["", *map(str, range(1, len(rows) + 1))]
    return [*found, Table(header, rows, "Correlation of ranks within folds")]
