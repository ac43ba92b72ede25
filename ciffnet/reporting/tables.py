"""An evaluation as tables of text, which the terminal and the report both show."""

from typing import Any, NamedTuple

from ciffnet.evaluation.comparison import WITHIN
from ciffnet.evaluation.controls import NAMES, signed
from ciffnet.evaluation.folds import fold_aucs
from ciffnet.evaluation.metrics import MEASURES, shown
from ciffnet.evaluation.operating_point import in_words
from ciffnet.evaluation.risk import Calibration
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
    bounds = figures[f"{name}_ci"]
    return shown(figures[name]) + (f" ({bounds[0]:.3f} to {bounds[1]:.3f})" if bounds else "")


def tables_of(result: Result) -> dict[str, Table]:
    """Those that the result has the figures for, by name."""
    parts = {f"fold {fold}": part for fold, part in result["folds"].items()} | {"pooled": result}
    found = {
        "cohorts": _cohorts(result.get("cohorts", {})),
        "measures": Table(
            ["", "images", "positives", "AUC", "average precision", "partial AUC"],
            [
                [name, p["images"], p["positives"], *(bounded(p, m) for m in MEASURES)]
                for name, p in parts.items()
            ],
            "Ranking, with 95% intervals. Partial AUC is the area above 80% sensitivity, at most 0.2.",
        ),
        "thresholds": _thresholds(result),
        "calls": _calls(result["at_sensitivity"]),
        "ranks": _ranks(result["within_patient"]),
        "breakdown": Table(
            ["group", "images", "positives", "AUC"],
            [
                [f"{name.replace('_', ' ')}: {value}", part["images"], part["positives"], bounded(part)]
                for name, groups in result["breakdown"].items()
                for value, part in groups.items()
                if len(groups) > 1
            ],
            "Subgroups",
        ),
    }
    found["calibration"] = _calibration(result)
    if "models" in result:
        found["models"] = Table(*auc_table(result["models"]), "Out-of-fold AUC")
        fit = [shown(value) for value in result["phase_1_fit"].values()]
        title = (
            "Phase 1's AUC, mean over folds. The wider the gap, the fewer errors phase 2 sees to learn from."
        )
        found["fit"] = Table(
            ["on its training images", "held out"], [fit] * any(result["phase_1_fit"].values()), title
        )
        found["segmentation"] = _dice(result["segmentation"])
    found["controls"] = _controls(result)
    sizes = [[one["images"], bounded(one)] for one in result.get("context_sizes", [])]
    found["context_sizes"] = Table(["most context images", "AUC"], sizes, "AUC by the amount of context")
    return {name: table for name, table in found.items() if table.rows}


def _controls(result: Result) -> Table:
    several = len(result["folds"]) > 1
    aucs = {"auc": "pooled AUC", WITHIN: "within folds"} if several else {"auc": "AUC"}
    rows = [
        [
            NAMES.get(name, name),
            *(bounded(one, key) for key in aucs),
            "" if name == one["gain_of"] else signed(one["gain"], one["gain_ci"]),
        ]
        for name, one in result["controls"].items()
    ]
    title = "Controls, with paired 95% intervals." + " Gains are within folds." * several
    if "model_plus_metadata" in result["controls"]:
        title += " Against count and metadata, the model has them too."
    return Table(["", *aucs.values(), "the model's gain over it"], rows, title)


def gains_table(models: list[Result], title: str) -> Table:
    rows = [
        [one["name"], bounded(one), shown(one[WITHIN]), signed(one["gain"], one["gain_ci"])] for one in models
    ]
    rows[0][-1] = ""
    return Table(
        ["", "pooled AUC", "within folds", "gain over the first"], rows, f"{title}, with 95% intervals"
    )


def comparison_tables(result: Result) -> list[Table]:
    counts = [counted(result[f"{noun}s"], noun) for noun in ("image", "patient", "positive")]
    pairs = enumerate(zip(result["models"], result["rank_correlation"], strict=True), 1)
    rows = [[f"{n}. {one['name']}", *(shown(value, 2) for value in values)] for n, (one, values) in pairs]
    header = ["", *map(str, range(1, len(rows) + 1))]
    return [
        gains_table(result["models"], ", ".join(counts)),
        Table(header, rows, "Correlation of ranks within folds"),
    ]


def _thresholds(result: Result) -> Table:
    points = {"0.5": result["at_half"]}
    if chosen := result["at_sensitivity"]:
        low, high = min(chosen["thresholds"]), max(chosen["thresholds"])
        span = f"{low:.3g}" + f" to {high:.3g}" * (high > low)
        points[f"{span}, for {chosen['wanted']:.0%} sensitivity on other patients"] = chosen
    measures = ["accuracy", "sensitivity", "specificity"]
    rows = [[name, *(shown(point[m]) for m in measures)] for name, point in points.items() if point]
    return Table(["threshold", *measures], rows, "Yes-or-no calls")


def _dice(found: list[Result]) -> Table:
    rows = [[f"phase {one['phase']}", one["fold"], one["masks"], shown(one["dice"])] for one in found]
    return Table(["segmenter", "fold", "held-out masks", "mean Dice"], rows, "Segmentation")


def _calls(calls: Result | None) -> Table:
    names = {"sensitivity": "sensitivity", "specificity": "specificity", "ppv": "PPV", "npv": "NPV"}
    names["flagged_per_positive"] = "lesions flagged per positive found"
    rows = [[words, bounded(calls, name)] for name, words in names.items()] if calls else []
    return Table(["", "with its 95% interval"], rows, "Acting at the chosen threshold")


def _calibration(result: Result) -> Table:
    rows, figures = [], result["calibration"]
    if figures:
        rows.append(["the scores", *(shown(figures[name], 4) for name in ("mean_score", "brier", "ece"))])
    if risks := result["risk"]:
        words = "the run's risks" if "test" in result else "risks, calibrated on other patients"
        rows.append([words, *(shown(risks[name], 4) for name in ("mean_risk", "brier", "ece"))])
    if figures:
        share = figures["prevalence"]
        rows.append(["always the share positive", shown(share, 4), shown(share * (1 - share), 4), ""])
    return Table(["", "mean", "Brier", "calibration error"], rows, "Calibration")


def _cohorts(cohorts: Result) -> Table:
    def cell(value: Any) -> str:
        if isinstance(value, list):
            return f"{value[1]:.3g} ({value[0]:.3g} to {value[2]:.3g})"
        return "unknown" if value is None else f"{value:.1%}" if isinstance(value, float) else f"{value:,}"

    rows = [
        [key.replace("_", " "), *(cell(one[key]) for one in cohorts.values())]
        for key in cohorts.get("run", ())
    ]
    return Table(["", "the run's, out of fold", "the test's"], rows, "The two cohorts: medians and quartiles")


def _ranks(ranks: Result) -> Table:
    places = {"first": "first", "top_three": "in the top three"} if ranks["compared"] else {}
    return Table(
        ["ranked", "share", "by chance"],
        [[words, shown(ranks[key]), shown(ranks[f"{key}_by_chance"])] for key, words in places.items()],
        f"Rank within the patient, of {counted(ranks['compared'], 'positive')} with siblings",
    )


def headline(result: Result) -> str:
    phase = f", phase {result['phase']}" if "phase" in result else ""
    phase += f", on {result['test']}" if "test" in result else ""
    within = f" pooled, and {bounded(result, WITHIN)} within folds" if len(result["folds"]) > 1 else ""
    return (
        f"{result['name']}{phase}: {counted(result['images'], 'image')} of "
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
    rows = [
        [
            name,
            *(shown(model["folds"][fold]) if fold in model["folds"] else "-" for fold in folds),
            shown(model["mean"]),
            "-" if model["sd"] is None else shown(model["sd"]),
            shown(model["pooled"]),
        ]
        for name, model in aucs.items()
    ]
    return ["model", *(f"fold {fold}" for fold in folds), "mean", "sd", "pooled"], rows


OPTIMISTIC = "These figures are optimistic: the epoch was chosen on the reported fold (monitor = fold)."


def show_run(run: Run) -> None:
    aucs = {name: fold_aucs(frame) for name, frame in models_of(run).items()}
    for table in Table(*auc_table(aucs), f"Out-of-fold AUC of {run.path}"), _dice(dice_of(run)):
        if table.rows:
            show_table(*table)
    if run.config.monitor == "fold":
        say(OPTIMISTIC)
