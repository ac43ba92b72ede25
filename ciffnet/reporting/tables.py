"""An evaluation as tables of text, which the terminal and the report both show."""

from typing import Any, NamedTuple

from ciffnet.evaluation.comparison import WITHIN
from ciffnet.evaluation.controls import NAMES, signed
from ciffnet.evaluation.folds import fold_aucs
from ciffnet.evaluation.metrics import MEASURES, shown
from ciffnet.evaluation.operating_point import in_words
from ciffnet.evaluation.risk import Calibration
from ciffnet.reporting.notes import OPTIMISTIC
from ciffnet.runs.folder import Run
from ciffnet.runs.results import dice_of, models_of
from ciffnet_support.errors import counted
from ciffnet_support.terminal import is_brief, say, show_table

Result = dict[str, Any]


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]
    title: str


def bounded(figures: Result, name: str = "auc") -> str:
    """A figure as text, with its interval if it has one."""
    bounds = figures[f"{name}_ci"]
    if not bounds:
        return shown(figures[name])
    return f"{shown(figures[name])} ({bounds[0]:.3f} to {bounds[1]:.3f})"


def tables_of(result: Result) -> dict[str, Table]:
    """Those that the result has the figures for, by name."""
    found = {
        "cohorts": _cohorts(result.get("cohorts", {})),
        "measures": _measures(result),
        "thresholds": _thresholds(result),
        "calls": _calls(result["at_sensitivity"]),
        "ranks": _ranks(result["within_patient"]),
        "breakdown": _breakdown(result["breakdown"]),
        "calibration": _calibration(result),
    }
    if "models" in result:
        found["models"] = Table(*auc_table(result["models"]), "Out-of-fold AUC")
        found["fit"] = _phase_1_fit(result["phase_1_fit"])
        found["segmentation"] = _dice(result["segmentation"])
    found["controls"] = _controls(result)
    found["context_sizes"] = _context_sizes(result.get("context_sizes", []))
    return {name: table for name, table in found.items() if table.rows}


def _measures(result: Result) -> Table:
    by_name = {f"fold {fold}": figures for fold, figures in result["folds"].items()} | {"pooled": result}
    rows = []
    for name, figures in by_name.items():
        measures = [bounded(figures, measure) for measure in MEASURES]
        rows.append([name, figures["images"], figures["positives"], *measures])
    header = ["", "images", "positives", "AUC", "average precision", "partial AUC"]
    title = "Ranking, with 95% intervals. Partial AUC is the area above 80% sensitivity, at most 0.2."
    return Table(header, rows, title)


def _breakdown(breakdown: Result) -> Table:
    rows = []
    for key, subgroups in breakdown.items():
        if len(subgroups) < 2:
            continue  # A single subgroup would only repeat the pooled figures.
        for value, figures in subgroups.items():
            name = f"{key.replace('_', ' ')}: {value}"
            rows.append([name, figures["images"], figures["positives"], bounded(figures)])
    return Table(["group", "images", "positives", "AUC"], rows, "Subgroups")


def _phase_1_fit(aucs: Result) -> Table:
    rows = []
    if any(aucs.values()):
        rows.append([shown(aucs["training_auc"]), shown(aucs["held_out_auc"])])
    title = "Phase 1's AUC, mean over folds. The wider the gap, the fewer errors phase 2 sees to learn from."
    return Table(["on its training images", "held out"], rows, title)


def _context_sizes(sizes: list[Result]) -> Table:
    rows = [[one["images"], bounded(one)] for one in sizes]
    return Table(["most context images", "AUC"], rows, "AUC by the amount of context")


def _controls(result: Result) -> Table:
    title = "Controls, with paired 95% intervals."
    headings = {"auc": "AUC"}
    if len(result["folds"]) > 1:
        title += " Gains are within folds."
        headings = {"auc": "pooled AUC", WITHIN: "within folds"}
    if "model_plus_metadata" in result["controls"]:
        title += " Against count and metadata, the model has them too."
    rows = []
    for name, one in result["controls"].items():
        aucs = [bounded(one, key) for key in headings]
        gain = "" if name == one["gain_of"] else signed(one["gain"], one["gain_ci"])
        rows.append([NAMES.get(name, name), *aucs, gain])
    return Table(["", *headings.values(), "the model's gain over it"], rows, title)


def gains_table(models: list[Result], title: str) -> Table:
    rows = [
        [one["name"], bounded(one), shown(one[WITHIN]), signed(one["gain"], one["gain_ci"])] for one in models
    ]
    rows[0][-1] = ""  # The first has no gain over itself.
    return Table(
        ["", "pooled AUC", "within folds", "gain over the first"], rows, f"{title}, with 95% intervals"
    )


def comparison_tables(result: Result) -> list[Table]:
    counts = [counted(result[f"{noun}s"], noun) for noun in ("image", "patient", "positive")]
    rows = []
    for place, model in enumerate(result["models"]):
        correlations = [shown(value, 2) for value in result["rank_correlation"][place]]
        rows.append([f"{place + 1}. {model['name']}", *correlations])
    header = ["", *map(str, range(1, len(rows) + 1))]
    return [
        gains_table(result["models"], ", ".join(counts)),
        Table(header, rows, "Correlation of ranks within folds"),
    ]


def _thresholds(result: Result) -> Table:
    points = {"0.5": result["at_half"]}
    if chosen := result["at_sensitivity"]:
        low, high = min(chosen["thresholds"]), max(chosen["thresholds"])
        span = f"{low:.3g} to {high:.3g}" if high > low else f"{low:.3g}"
        points[f"{span}, for {chosen['wanted']:.0%} sensitivity on other patients"] = chosen
    measures = ["accuracy", "sensitivity", "specificity"]
    rows = []
    for name, point in points.items():
        if point:
            rows.append([name, *(shown(point[measure]) for measure in measures)])
    return Table(["threshold", *measures], rows, "Yes-or-no calls")


def _dice(found: list[Result]) -> Table:
    rows = [[f"phase {one['phase']}", one["fold"], one["masks"], shown(one["dice"])] for one in found]
    return Table(["segmenter", "fold", "held-out masks", "mean Dice"], rows, "Segmentation")


def _calls(calls: Result | None) -> Table:
    names = {
        "sensitivity": "sensitivity",
        "specificity": "specificity",
        "ppv": "PPV",
        "npv": "NPV",
        "flagged_per_positive": "lesions flagged per positive found",
    }
    rows = [[words, bounded(calls, name)] for name, words in names.items()] if calls else []
    return Table(["", "with its 95% interval"], rows, "Acting at the chosen threshold")


def _calibration(result: Result) -> Table:
    figures, risks = result["calibration"], result["risk"]
    rows = []
    if figures:
        rows.append(["the scores", *(shown(figures[name], 4) for name in ("mean_score", "brier", "ece"))])
    if risks:
        words = "the run's risks" if "test" in result else "risks, calibrated on other patients"
        rows.append([words, *(shown(risks[name], 4) for name in ("mean_risk", "brier", "ece"))])
    if figures:
        share = figures["prevalence"]
        rows.append(["always the share positive", shown(share, 4), shown(share * (1 - share), 4), ""])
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
    places = {"first": "first", "top_three": "in the top three"} if ranks["compared"] else {}
    return Table(
        ["ranked", "share", "by chance"],
        [[words, shown(ranks[key]), shown(ranks[f"{key}_by_chance"])] for key, words in places.items()],
        f"Rank within the patient, of {counted(ranks['compared'], 'positive')} with siblings",
    )


def headline(result: Result) -> str:
    subject = result["name"]
    if "phase" in result:
        subject += f", phase {result['phase']}"
    if "test" in result:
        subject += f", on {result['test']}"
    within = f" pooled, and {bounded(result, WITHIN)} within folds" if len(result["folds"]) > 1 else ""
    return (
        f"{subject}: {counted(result['images'], 'image')} of "
        f"{counted(result['patients'], 'patient')}, {result['positives']:,} positive. "
        f"AUC {bounded(result)}{within}."
    )


def show(result: Result) -> None:
    for name, table in tables_of(result).items():
        if name == "controls" or not is_brief():
            show_table(*table)
    say(headline(result))
    if result.get("operating_point") and not is_brief():
        say(in_words(Calibration(**result["operating_point"])))
    for remark in result["notes"]:
        say(remark)
    if "verdict" in result:
        say(result["verdict"]["sentence"])


def auc_table(aucs: dict[str, dict]) -> tuple[list[str], list[list[str]]]:
    """The header and rows for models' `fold_aucs`."""
    folds = sorted({fold for model in aucs.values() for fold in model["folds"]})
    rows = []
    for name, model in aucs.items():
        by_fold = [shown(model["folds"][fold]) if fold in model["folds"] else "-" for fold in folds]
        deviation = "-" if model["sd"] is None else shown(model["sd"])
        rows.append([name, *by_fold, shown(model["mean"]), deviation, shown(model["pooled"])])
    return ["model", *(f"fold {fold}" for fold in folds), "mean", "sd", "pooled"], rows


def show_run(run: Run) -> None:
    aucs = {name: fold_aucs(frame) for name, frame in models_of(run).items()}
    tables = [Table(*auc_table(aucs), f"Out-of-fold AUC of {run.path}"), _dice(dice_of(run))]
    for table in tables:
        if table.rows:
            show_table(*table)
    if run.config.monitor == "fold":
        say(OPTIMISTIC)
