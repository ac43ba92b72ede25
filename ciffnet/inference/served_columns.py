"""What a SavedModel's signatures call the columns of the setting `inputs`."""

import keyword
import re
import unicodedata
from collections.abc import Sequence

from tfrecords_tools.input_columns import InputColumn

_TAKEN = ("images", "jpegs", "features", "age", "sex", "site")


def argument_names(columns: Sequence[InputColumn]) -> list[str]:
    """Each heading as a plain identifier in lower case, which no other argument has."""
    names: list[str] = []
    for column in columns:
        letters = unicodedata.normalize("NFKD", column.name).encode("ascii", "ignore").decode()
        name = re.sub(r"[^a-z0-9]+", "_", letters.lower()).strip("_")
        while not name.isidentifier() or keyword.iskeyword(name) or name in (*_TAKEN, *names):
            name = f"column_{name or len(names) + 1}"
        names.append(name)
    return names
