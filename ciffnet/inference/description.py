"""What an export says about itself: facts for programs, its arguments' names, and its model card."""

import json
import keyword
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader

from ciffnet import __version__
from ciffnet.data.input_columns import InputColumn
from ciffnet.evaluation.calibration import Calibration
from ciffnet.evaluation.comparison import Comparison
from ciffnet.evaluation.formatting import bounded
from ciffnet.runs.folder import Run, describe_choice
from tfrecords_tools._support.errors import counted
from tfrecords_tools.tables import metadata

FORMAT_VERSION = 4  # Earlier SavedModels choose other siblings for a patient who has more than the limit.
NOTICE = "Research software, not a medical device. Do not base anyone's care on it."


def describe(run: Run, chosen: Mapping[int, int], calibration: Calibration | None) -> dict[str, Any]:
    known = run.description.records
    return {
        "format_version": FORMAT_VERSION,
        **known.model_dump(include={"size", "geometry", "positive"}),
        **({"features": known.features} if known.features else {}),
        **({"inputs": _served_inputs(run)} if run.description.inputs else {}),
        "context": run.config.scoring_context if run.uses_context(chosen) else 0,
        "folds": run.describe(chosen),
        "calibration": calibration._asdict() if calibration else None,
    }


def onnx_metadata(run: Run, chosen: Mapping[int, int], calibration: Calibration | None) -> dict[str, str]:
    """ONNX's metadata holds text alone, so whatever is not a word is JSON."""
    facts = describe(run, chosen, calibration)
    facts |= {
        "notice": NOTICE,
        "ciffnet_version": __version__,
        # This model takes images at its own size, where a SavedModel takes them as the records hold them.
        "size": run.config.size or facts["size"],
        "records_size": facts["size"],
        "missing_context": run.config.missing_context,
        "feature_names": run.description.records.feature_names,
        "inputs": [one.model_dump() for one in run.description.inputs],
        "metadata": _metadata_encoding(run),
    }
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in facts.items()}


def _metadata_encoding(run: Run) -> list[dict[str, Any]]:
    """What each place of `primary_metadata` and `context_metadata` holds. Whatever is unknown is 0."""
    places: list[dict[str, Any]] = []
    if run.config.metadata:
        scaling = {"at_most": metadata.OLDEST, "minus": metadata.AGE_CENTRE, "over": metadata.AGE_UNIT}
        places += [{"column": "age", "holds": "known"}, {"column": "age", "holds": "number", **scaling}]
        for field, categories in metadata.CATEGORIES.items():
            places += [{"column": field, "holds": "class", "words": one.split(", ")} for one in categories]
    columns = run.description.inputs
    for one in columns:
        places += [{"column": one.name, "holds": "class", "words": [word]} for word in one.classes]
    for holds in "known", "number":
        places += [{"column": one.name, "holds": holds} for one in columns if not one.classes]
    return places


def _served_inputs(run: Run) -> list[dict[str, Any]]:
    columns = run.description.inputs
    return [
        {
            "name": name,
            "column": one.name,
            "type": "string" if one.classes else "float32",
            "classes": one.classes,
        }
        for name, one in zip(argument_names(columns), columns, strict=True)
    ]


def model_card(run: Run, chosen: Mapping[int, int], facts: Mapping[str, Any]) -> str:
    templates = Environment(loader=PackageLoader("ciffnet.inference", "."), keep_trailing_newline=True)
    templates.filters["as_text"] = _as_text
    return templates.get_template("model_card.md.j2").render(
        facts,
        version=__version__,
        config=run.config,
        models=describe_choice(chosen),
        images=run.images,
        extra=bool(run.description.extras),
        feature_names=run.description.records.feature_names,
        aucs=_held_out_aucs(run.out_of_fold(chosen)),
    )


def _as_text(text: str) -> str:
    """A user's words in a Markdown table, where they are neither markup nor a cell's end."""
    return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", " ".join(text.split()))


def _held_out_aucs(predictions: pd.DataFrame) -> str:
    """Describe the AUC of all the folds together and, if there are several, of each."""

    def measured(rows: pd.DataFrame) -> dict[str, Any]:
        return Comparison(rows, {"model": rows["target"]}).figures("model")

    pooled = measured(predictions)
    interval = "with its 95% interval" if pooled["auc_ci"] else "with too few patients for an interval"
    words = f"{bounded(pooled)}, {interval}, on {counted(int(predictions['label'].sum()), 'positive')}"
    if predictions["fold"].nunique() > 1:
        by_fold = [f"{bounded(measured(own))} in fold {fold}" for fold, own in predictions.groupby("fold")]
        words += f". It is {', '.join(by_fold)}"
    return words


_RESERVED_NAMES = ("images", "jpegs", "features", "age", "sex", "site")


def argument_names(columns: Sequence[InputColumn]) -> list[str]:
    """Each heading as a plain identifier in lower case, which no other argument has."""
    names: list[str] = []
    for column in columns:
        letters = unicodedata.normalize("NFKD", column.name).encode("ascii", "ignore").decode()
        name = re.sub(r"[^a-z0-9]+", "_", letters.lower()).strip("_")
        while not name.isidentifier() or keyword.iskeyword(name) or name in (*_RESERVED_NAMES, *names):
            name = f"column_{name or len(names) + 1}"
        names.append(name)
    return names
