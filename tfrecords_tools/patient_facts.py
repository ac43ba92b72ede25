"""One patient's age, sex and site, given as flags in the place of a table."""

from numbers import Real

from tfrecords_tools import metadata
from tfrecords_tools._support.errors import InputError, listing

Facts = dict[str, float | str]  # by their columns' names, as a table's cells would be read
SHORT_SEXES = {"m": "male", "f": "female"}


def read_facts(age: float | None, sex: str | None, site: str | None) -> Facts:
    """Those that are given. A table may hold words that models do not know, but a flag may not."""
    facts: Facts = {}
    if age is not None:
        if isinstance(age, bool) or not isinstance(age, Real) or not 0 <= age <= metadata.OLDEST:
            shown = f"{age:g}" if isinstance(age, float) else repr(age)
            raise InputError(
                f"--age must be a number of years from 0 to {metadata.OLDEST:g}, not {shown}. Leave it out "
                "if it is unknown."
            )
        facts["age"] = float(age)
    for field, given in ("sex", sex), ("site", site):
        if given is None:
            continue
        word, known = str(given).strip().lower(), metadata.words_of(field)
        if word not in known:
            raise InputError(
                f"--{field} {given!r} is not known. Leave it out, or give one of: {listing(known, 100)}."
            )
        facts[field] = SHORT_SEXES.get(word, word)
    return facts
