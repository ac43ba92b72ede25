"""What a model's training inputs were like, and how other inputs drift from them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from ciffnet.data.input_columns import InputColumn, class_numbers
from tfrecords_tools._support.errors import counted, listing
from tfrecords_tools.tables import metadata
from tfrecords_tools.tables.cells import as_words

_AGE_MARGIN = 15  # years beyond the training range that are no drift
_FAR_COUNT = 3  # A patient with so many times the most lesions, or the fewest over it, is far outside.
_RARELY_KNOWN = 4  # A column is as good as missing where it is known so many times less often.
_RANGE_MARGIN = 0.25  # of a feature's training range, on each side
_OUTSIDE_SHARE = 0.25  # of the images, whose value must lie beyond that
_WILD_MARGIN = 3  # One value that lies so many ranges outside is enough, as 999 for "unknown" does.
_NARROWER = 5  # A spread that is so many times narrower suggests other units.
_PATIENTS_FOR_A_SPREAD = 10
_ODD_FEATURES_OF_ONE_PATIENT = 0.02  # One patient can lie outside in this share of many features by chance.


class Range(NamedTuple):
    """`middle` is the distance from the first to the third quartile."""

    lowest: float
    highest: float
    middle: float

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        lowest, first, third, highest = np.quantile(values.astype(float), [0, 0.25, 0.75, 1]).tolist()
        return cls(lowest, highest, third - first)

    def __str__(self) -> str:
        return f"{self.lowest:.4g} to {self.highest:.4g}"

    def outside(self, values: np.ndarray, margin: float) -> np.ndarray:
        return np.asarray((values < self.lowest - margin) | (values > self.highest + margin))

    def dwarfs(self, other: "Range") -> bool:
        """Whether `other` is so narrow that it is likely to be in larger units."""
        widths = [(one.middle, one.highest - one.lowest) for one in (self, other)]
        return all(ours > _NARROWER * theirs for ours, theirs in zip(*widths, strict=True))


class ColumnProfile(BaseModel):
    """Of a column of the setting `inputs`: the share that is `known`, and its range or its classes."""

    known: float
    numbers: Range | None = None
    classes: list[str] = []

    @classmethod
    def of(cls, cells: pd.Series, column: InputColumn) -> Self:
        if column.classes:
            places = class_numbers(cells, column)
            classes = [column.classes[place] for place in np.unique(places[places >= 0])]
            return cls(known=float((places >= 0).mean()), classes=classes)
        values = cells.dropna().to_numpy()
        return cls(known=len(values) / len(cells), numbers=Range.of(values) if len(values) else None)

    def drift(self, cells: pd.Series, column: InputColumn, has_a_spread: bool) -> Iterator[str]:
        """Each goes on from the column's name."""
        theirs = self.of(cells, column)
        if theirs.known * _RARELY_KNOWN < self.known:
            yield f"is known for {theirs.known:.0%} of the images, and was for {self.known:.0%} in training."
        if column.classes:
            unseen = as_words(cells.astype(str))[class_numbers(cells, column) < 0]
            if len(unseen := unseen[unseen != ""]):
                yield (
                    f"has values that the model never learnt, for {counted(len(unseen), 'image')}: "
                    f"{listing(map(repr, unseen.unique()))}. They count as unknown. It knows "
                    f"{listing(map(repr, column.classes), 20)}."
                )
        elif self.numbers and theirs.numbers:
            values, width = cells.dropna().to_numpy(), self.numbers.highest - self.numbers.lowest
            many = self.numbers.outside(values, _RANGE_MARGIN * width).mean() > _OUTSIDE_SHARE
            wild = self.numbers.outside(values, _WILD_MARGIN * width).any()
            if many or wild or (has_a_spread and self.numbers.dwarfs(theirs.numbers)):
                yield (
                    f"is {theirs.numbers}, and was {self.numbers} in training. Check its units, and that "
                    "what is unknown is blank."
                )


class Profile(BaseModel):
    """A summary that holds no image, name or single vector. A run profiles its images apart from this.

    Attributes:
        known: The share of the images that have an age, a sex and a site.
        values: For sex and site, the categories that occur.
        features: The range of each of the vectors' columns.
        inputs: Each column of that setting, by its name.
    """

    known: dict[str, float]
    ages: Range | None
    values: dict[str, list[str]]
    lesions_per_patient: Range
    features: list[Range] = []
    inputs: dict[str, ColumnProfile] = {}

    @classmethod
    def of(cls, rows: pd.DataFrame, vectors: np.ndarray | None = None) -> Self:
        """`rows` has the columns patient_id, age, sex and site."""
        fields = _as_the_model_reads(rows)
        ages = fields["age"].dropna().to_numpy(float)
        return cls(
            known={name: float(column.notna().mean()) for name, column in fields.items()},
            ages=Range.of(ages) if len(ages) else None,
            values={name: sorted(fields[name].dropna().unique()) for name in metadata.CATEGORIES},
            lesions_per_patient=Range.of(rows["patient_id"].value_counts().to_numpy()),
            features=[] if vectors is None else [Range.of(column) for column in vectors.T],
        )

    def drift(
        self,
        rows: pd.DataFrame,
        where: str,
        metadata: bool,
        counts: bool,
        headings: Mapping[str, str] | None = None,
        have_a_table: bool = True,
    ) -> list[str]:
        """A sentence for each way in which `rows` differ in what the model uses: `metadata`, `counts`.

        `headings` has the table's own name for the column of age, sex and site.
        """
        found: list[str] = []
        if metadata:
            found += self._about_metadata(rows, headings or {}, have_a_table)
        if counts:
            found += self._about_counts(rows)
        return [f"in {where}, {sentence}" for sentence in found]

    def _about_metadata(
        self, rows: pd.DataFrame, headings: Mapping[str, str], have_a_table: bool
    ) -> Iterator[str]:
        fields = _as_the_model_reads(rows)
        for name, column in fields.items():
            known = column.notna()
            if known.mean() * _RARELY_KNOWN < self.known[name]:
                trained_on = f" ({self.ages})" if name == "age" else ""
                other_hint = f"name it with --column {name}=NAME" if have_a_table else f"give --{name}"
                yield (
                    f"{known.sum():,} of {counted(len(rows), 'image')} have a known {name}, and "
                    f"{self.known[name]:.0%} had one in training{trained_on}. The others count as unknown. "
                    f"Give a table with that column, or {other_hint}."
                )
        yield from self._about_ages(rows, headings.get("age", "age"))
        for name in metadata.CATEGORIES:
            unseen = rows[name].notna() & (rows[name] != "") & ~fields[name].isin(self.values[name])
            if unseen.any():
                words = listing(map(repr, rows[name][unseen].unique()))
                yield (
                    f"column {headings.get(name, name)} has values that the model never learnt, for "
                    f"{counted(int(unseen.sum()), 'image')}: {words}. "
                    f"It knows {listing(self.values[name]) or 'none'}."
                )

    def _about_ages(self, rows: pd.DataFrame, heading: str) -> Iterator[str]:
        aged = rows[rows["age"].notna()]
        ages = aged["age"].to_numpy(float)
        if not len(ages):
            return
        if self.ages is None:
            yield f"column {heading} has ages, and training had none. Leave that column out."
            return
        odd = self.ages.outside(ages, _AGE_MARGIN) | (ages < 0) | (ages > metadata.OLDEST)
        if _has_a_spread(aged) and self.ages.dwarfs(Range.of(ages)):
            odd[:] = True
        if odd.any():
            yield (
                f"column {heading} has ages of {Range.of(ages[odd])} for {counted(int(odd.sum()), 'image')}, "
                f"and the training images' are {self.ages}. Ages must be in years, and blank if unknown."
            )

    def _about_counts(self, rows: pd.DataFrame) -> Iterator[str]:
        usual, counts = self.lesions_per_patient, rows["patient_id"].value_counts()
        odd = counts[(counts > usual.highest * _FAR_COUNT) | (counts * _FAR_COUNT < usual.lowest)]
        if len(odd):
            yield (
                f"the lesions of {counted(len(odd), 'patient')} number {odd.min():,} to {odd.max():,}, and "
                f"in training {usual.lowest:,.0f} to {usual.highest:,.0f}: {listing(sorted(odd.index), 5)}. "
                "Check that patient_id names one person, with all their lesions."
            )

    def input_drift(
        self, rows: pd.DataFrame, cells: pd.DataFrame, columns: Sequence[InputColumn], where: str
    ) -> list[str]:
        """`cells` has those of the model's `columns` that were given for `rows`."""
        has_a_spread = _has_a_spread(rows)
        return [
            f"in {where}, column {one.name} {sentence}"
            for one in columns
            if one.name in cells
            for sentence in self.inputs[one.name].drift(cells[one.name], one, has_a_spread)
        ]

    def feature_drift(
        self, rows: pd.DataFrame, vectors: np.ndarray, names: Sequence[str], where: str
    ) -> list[str]:
        """`vectors` are those of `rows`, with their columns, called `names`, in the training order."""
        has_a_spread, odd = _has_a_spread(rows), []
        for name, trained, column in zip(names, self.features, vectors.T, strict=True):
            margin = _RANGE_MARGIN * (trained.highest - trained.lowest)
            outside = trained.outside(column, margin).mean() > _OUTSIDE_SHARE
            if outside or (has_a_spread and trained.dwarfs(Range.of(column))):
                odd.append(f"{name} is {Range.of(column)}, and was {trained}")
        by_chance = 0 if has_a_spread else _ODD_FEATURES_OF_ONE_PATIENT * len(names)
        if len(odd) <= by_chance:
            return []
        return [
            f"in {where}, {len(odd):,} of {counted(len(names), 'feature')} differ far from training: "
            f"{listing(odd, 5, '; ')}. Check their units and order, and that one model made them all."
        ]


def _has_a_spread(rows: pd.DataFrame) -> bool:
    """A few patients' lesions are more alike than a cohort's, so their spread says nothing."""
    return bool(rows["patient_id"].nunique() >= _PATIENTS_FOR_A_SPREAD)


def _as_the_model_reads(rows: pd.DataFrame) -> pd.DataFrame:
    """Age, and the categories of sex and site, with NaN for what is unknown."""
    categories = {name: metadata.category_of(rows[name], name) for name in metadata.CATEGORIES}
    return pd.DataFrame({"age": rows["age"].where(rows["age"] >= 0), **categories})
