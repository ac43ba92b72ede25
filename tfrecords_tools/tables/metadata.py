"""Age, sex and site: the known words, the checks, and their form as a model's input."""

from collections.abc import Mapping
from numbers import Real

import numpy as np
import pandas as pd

from tfrecords_tools._support.errors import InputError, counted, listing

Facts = dict[str, float | str]  # by their columns' names, as a table's cells would be read
SHORT_SEXES = {"m": "male", "f": "female"}
AGE_CENTRE = 55.0
AGE_UNIT = 20.0
OLDEST = 110.0
# Each category is one input. A stored run relies on their order, so only words may be added.
CATEGORIES = {
    "sex": ("male, m, man", "female, f, woman"),
    "site": (
        "head/neck, head and neck, head neck, head_neck_face, head, neck, face, scalp, ear, nose, lip",
        "upper extremity, upper_extremity, upper limb, arm, forearm, hand",
        "lower extremity, lower_extremity, lower limb, leg, thigh, foot",
        "torso, anterior torso, posterior torso, lateral torso, trunk, back, chest, abdomen",
        "palms/soles, acral, palm, sole",
        "oral/genital, oral_genital, genital, anogenital region",
    ),
}
# The field that each input belongs to. Age has two: whether it is known, and its value.
_FIELD_WIDTHS = [2, *map(len, CATEGORIES.values())]
FIELD_OF = np.repeat(np.arange(len(_FIELD_WIDTHS)), _FIELD_WIDTHS)
WIDTH = len(FIELD_OF)
# Inputs that differ have different products with this, by which they can be put in order.
AS_ONE_NUMBER = np.array([8, 1, *(16 << n for n in range(WIDTH - 2))], np.float32)


def words_of(field: str) -> dict[str, int]:
    """The number of each known word's category."""
    return {word: n for n, words in enumerate(CATEGORIES[field]) for word in words.split(", ")}


def category_of(words: pd.Series, field: str) -> pd.Series:
    """Each word's category, under its first name, or NaN where the word is not known."""
    names = [category.partition(", ")[0] for category in CATEGORIES[field]]
    return words.map({word: names[number] for word, number in words_of(field).items()})


def encode(rows: pd.DataFrame) -> np.ndarray:
    """Return the inputs of each row as (rows, WIDTH), with zeros for whatever is unknown."""
    age = rows["age"].to_numpy(float)
    known = age >= 0  # This is false for NaN too.
    columns = [known, np.where(known, np.minimum(age, OLDEST) - AGE_CENTRE, 0) / AGE_UNIT]
    for field, categories in CATEGORIES.items():
        number = rows[field].map(words_of(field)).to_numpy(float)
        columns += [number == n for n in range(len(categories))]
    return np.column_stack(columns).astype(np.float32)


def odd_ages(ages: pd.Series, headings: Mapping[str, str]) -> list[str]:
    """Return a sentence about the ages that cannot be years, if there are any."""
    odd = ages[(ages < 0) | (ages > OLDEST)]
    if odd.empty:
        return []
    return [
        f"column {headings.get('age', 'age')} has ages of {odd.min():g} to {odd.max():g} for "
        f"{counted(len(odd), 'image')}. Ages must be in years, from 0 to {OLDEST:g}, and blank if unknown."
    ]


def oddities(rows: pd.DataFrame, where: str, headings: Mapping[str, str]) -> list[str]:
    """What a model that takes metadata cannot use of these rows, whatever it was trained on."""
    found = [f"in {where}, {fault}" for fault in odd_ages(rows["age"], headings)]
    for field in CATEGORIES:
        cells = rows[field]
        odd = cells[(cells != "") & ~cells.isin(words_of(field))]
        if len(odd):
            words = listing(map(repr, odd.unique()))
            found.append(f"in {where}, the {field} of {counted(len(odd), 'image')} is not known: {words}.")
    if not encode(rows).any():
        found.append(f"the model takes age, sex and site, and {where} have none. All count as unknown.")
    return found


def read_facts(age: float | None, sex: str | None, site: str | None) -> Facts:
    """Read the flags that describe one patient. Unlike a table, they may not hold an unknown word."""
    facts: Facts = {}
    if age is not None:
        if isinstance(age, bool) or not isinstance(age, Real) or not 0 <= age <= OLDEST:
            shown = f"{age:g}" if isinstance(age, float) else repr(age)
            raise InputError(
                f"--age must be a number of years from 0 to {OLDEST:g}, not {shown}. Leave it out "
                "if it is unknown."
            )
        facts["age"] = float(age)
    for field, given in ("sex", sex), ("site", site):
        if given is None:
            continue
        word, known = str(given).strip().lower(), words_of(field)
        if word not in known:
            raise InputError(
                f"--{field} {given!r} is not known. Leave it out, or give one of: {listing(known, 100)}."
            )
        facts[field] = SHORT_SEXES.get(word, word)
    return facts
