"""Plain descriptions of one model's scores: calls at 0.5, ranks within patients, and their cohort."""

from typing import Any

import pandas as pd

from ciffnet.evaluation.metrics import confusion


def are_probabilities(rows: pd.DataFrame) -> bool:
    return bool(rows["score"].between(0, 1).all())


def at_half(rows: pd.DataFrame) -> dict[str, float | None] | None:
    """The figures of flagging scores from 0.5 up, which only makes sense of probabilities."""
    if not are_probabilities(rows):
        return None
    return confusion(rows["label"], rows["score"] >= 0.5)


def within_patient(rows: pd.DataFrame) -> dict[str, Any]:
    """Each positive's place among its patient's scored lesions, from 1. A tie counts against it."""
    scores = rows.groupby("patient_id")["score"]
    rank = scores.rank(method="max", ascending=False).astype(int)
    positives = rows.assign(rank=rank, count=scores.transform("size"))[rows["label"] == 1]
    compared = positives[positives["count"] > 1]

    def mean(values: pd.Series) -> float | None:
        return float(values.mean()) if len(values) else None

    return {
        "compared": len(compared),
        "first": mean(compared["rank"] == 1),
        "top_three": mean(compared["rank"] <= 3),
        "first_by_chance": mean(1 / compared["count"]),
        "top_three_by_chance": mean((3 / compared["count"]).clip(upper=1)),
        "ranks": positives[["image_name", "patient_id", "rank", "count"]].to_dict("records"),
    }


def cohort(rows: pd.DataFrame) -> dict[str, Any]:
    """What sets one cohort apart from another. A list has a lower quartile, a median and an upper one."""

    def quartiles(values: pd.Series) -> list[float] | None:
        return values.quantile([0.25, 0.5, 0.75]).tolist() if values.notna().any() else None

    return {
        "images": len(rows),
        "patients": rows["patient_id"].nunique(),
        "prevalence": float(rows["label"].mean()),
        "lesions_per_patient": quartiles(rows.groupby("patient_id")["count"].first()),
        "age": quartiles(rows["age"]),
        "scores_of_negatives": quartiles(rows["score"][rows["label"] == 0]),
        "scores_of_positives": quartiles(rows["score"][rows["label"] == 1]),
    }
