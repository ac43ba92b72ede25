"""`blend`: the members' out-of-fold blend with its figures, and the same blend of their submissions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ciffnet.blending import stacking
from ciffnet.evaluation.comparison import Comparison
from ciffnet.evaluation.folds import parts
from ciffnet.runs.members import Members
from ciffnet_support.atomic import write_json, write_text
from ciffnet_support.errors import InputError, listing
from tfrecords_tools.delimited import to_csv
from tfrecords_tools.table import image_key

OOF, SUBMISSION, SUMMARY = FILES = "oof.csv", "submission.csv", "blend.json"
_BEST = "best member"


def _feature_sets(
    ranks: np.ndarray, rows: pd.DataFrame, training: pd.DataFrame | None
) -> dict[str, np.ndarray]:
    """Each blend's inputs. Without `training` rows there is no metadata. The last one is written."""
    sets = {"weighted": ranks}
    if training is not None:
        sets["with age, sex and site"] = known = np.hstack(
            [ranks, stacking.clinical_features(rows, training)]
        )
        sets["with count and visits too"] = np.hstack([known, stacking.visit_features(rows)])
    return sets


def blend(
    members: Members, out: Path, metadata: bool, tests: Sequence[pd.Series], test_rows: pd.DataFrame | None
) -> dict[str, Any]:
    """`tests` has each member's test scores by image name, or none. `test_rows` describes those images."""
    named = members.folds.loc[:, members.folds.nunique() > 1]
    rows = members.rows.assign(fold=named.iloc[:, 0] if named.shape[1] else 0)
    part, labels = parts(rows), rows["label"].to_numpy()
    if any(len(np.unique(labels[part != name])) < 2 for name in np.unique(part)):
        raise InputError(
            "A blend is fitted on the other folds, so each class must be in two or more of them."
        )
    ranks, training = stacking.ranked(members.scores, members.folds), rows if metadata else None
    sets = _feature_sets(ranks, rows, training)
    final, features = list(sets.items())[-1]
    scores = {_BEST: stacking.best_member(ranks, labels, part), "mean": ranks.mean(axis=1)}
    scores |= {name: stacking.cross_fitted(inputs, labels, part) for name, inputs in sets.items()}
    compared, stack = Comparison(rows.assign(fold=part), scores), stacking.Stack.fit(features, labels)
    notes = list(members.notes)
    if members.folds_differ:
        notes.append(
            "The members' folds differ, so a little of each fold's labels leaks in through the weights."
        )
    if metadata:
        notes.append(
            "Count and visits describe how images were collected, not skin. --no-metadata leaves all out."
        )
    result = {
        "blends": [{"name": name, **compared.figures(name), **compared.gain(name, _BEST)} for name in scores],
        "written": final,
        "weights": dict(zip(members.scores, stack.weights.tolist(), strict=False)),
        "notes": notes,
    }
    frames = {OOF: pd.DataFrame({"image_name": rows["image_name"], "target": scores[final]})}
    if tests:
        test_scores, described = _aligned(dict(zip(members.scores, tests, strict=True)), test_rows)
        if metadata:
            _require_metadata(rows, described)
        inputs = _feature_sets(stacking.ranked(test_scores, 0 * test_scores), described, training)[final]
        frames[SUBMISSION] = pd.DataFrame(
            {"image_name": tests[0].index, "target": stack.probabilities(inputs)}
        )
    elif (out / SUBMISSION).exists():
        raise InputError(f"{out / SUBMISSION} is of an earlier blend. Choose another --out, or remove it.")
    for name, frame in frames.items():
        write_text(out / name, to_csv(frame))
    write_json(out / SUMMARY, result)
    return result


def _require_metadata(training: pd.DataFrame, test: pd.DataFrame) -> None:
    """A test table that lacks what the blend learnt from would lower its scores without a sign."""

    def known(rows: pd.DataFrame) -> set[str]:
        given = {name: rows[name].fillna("").ne("").any() for name in ("age", "sex", "site")}
        return {name for name, there in (given | {"patient_id": rows["count"].max() > 1}).items() if there}

    if lacking := known(training) - known(test):
        raise InputError(
            f"The test images have no {listing(sorted(lacking))}. Add that, or give --no-metadata."
        )


def _aligned(tests: Mapping[str, pd.Series], rows: pd.DataFrame | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The test scores and their images' rows, both in the first member's order."""
    keyed = {name: scores.set_axis(scores.index.map(image_key)) for name, scores in tests.items()}
    first, keys = next((name, scores.index) for name, scores in keyed.items())
    for name, scores in keyed.items():
        if len(odd := keys.symmetric_difference(scores.index)):
            raise InputError(f"The test scores of {first} and {name} differ in these images: {listing(odd)}.")
    described = pd.DataFrame()
    if rows is not None:
        rows = rows.assign(count=rows.groupby("patient_id")["image_name"].transform("size"))
        described = rows.set_axis(rows["image_name"].map(image_key).to_numpy())
        if len(absent := keys.difference(described.index)):
            raise InputError(f"The test table or records lack these scored images: {listing(absent)}.")
        described = described.loc[keys].reset_index(drop=True)
    return pd.DataFrame({name: scores[keys].to_numpy() for name, scores in keyed.items()}), described
