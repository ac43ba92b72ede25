"""The tables of `compare` and `blend`."""

from ciffnet.evaluation.comparison import WITHIN
from ciffnet.evaluation.digits import bounded, decimals, signed
from ciffnet.evaluation.metrics import shown
from ciffnet.reporting.tables import Result, Table, sample_size
from ciffnet.runs.sweeps import as_typed


def gains_table(models: list[Result], title: str) -> Table:
    rows = []
    for one in models:
        within = shown(one[WITHIN], decimals(one[f"{WITHIN}_ci"]))
        gain = signed(one["gain"], one["gain_ci"])
        rows.append([one["name"], bounded(one), bounded(one, "pauc"), within, gain])
    rows[0][-1] = ""  # The first has no gain over itself.
    header = ["", "pooled AUC", "partial AUC", "within folds", "gain over the first"]
    return Table(header, rows, f"{title}, with 95% intervals")


def comparison_tables(result: Result) -> list[Table]:
    models, recipes = result["models"], result["recipes"]
    found = [gains_table(models, sample_size(result))]
    if len(recipes) < len(models):
        found.insert(0, gains_table(recipes, "Each recipe's mean over its seeds"))

    runs = [one for one in models if one["settings"]]
    if runs:
        rows = [[one["name"], *map(as_typed, one["settings"].values())] for one in runs]
        found.append(Table(["", *runs[0]["settings"]], rows, "The settings in which the runs differ"))

    rows = []
    for place, model in enumerate(models):
        correlations = [shown(value, 2) for value in result["rank_correlation"][place]]
        rows.append([f"{place + 1}. {model['name']}", *correlations])
    header = ["", *map(str, range(1, len(rows) + 1))]
    return [*found, Table(header, rows, "Correlation of ranks within folds")]
