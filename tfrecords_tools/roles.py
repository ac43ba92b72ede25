"""Which of a table's columns has which role: by the usual headings, or by the user's `--column`."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import pandas as pd

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.delimited import MISSING, column_key, headings
from tfrecords_tools.diagnoses import Vocabulary
from tfrecords_tools.label_columns import is_label_column

_SITE_LEVELS = tuple(f"anatom_site_{level}" for level in range(1, 6))
ALIASES = {
    "image_name": ("image_name", "image", "image_id", "isic_id", "img_id", "filename", "file_name", "derm"),
    "patient_id": ("patient_id", "patient", "patientid"),
    "lesion_id": ("lesion_id", "lesionid"),
    "sex": ("sex", "gender"),
    "age": ("age_approx", "age", "age_approximate"),
    "site": (
        *("anatom_site_general_challenge", "anatom_site_general", "localization", "site"),
        *(*_SITE_LEVELS, "anatom_site", "body_site", "region", "location"),
    ),
    "fold": ("fold",),
}
# Files of features or scores may call their names so too. The last may be a mere row number.
OTHER_NAME_COLUMNS = ("image_path", "file_path", "filepath", "path", "file", "name", "id")
DESCRIBED_ROLES = ("age", "sex", "site")
_LABEL_ROLES = ("target", "diagnosis")
_UNKNOWN = MISSING | {"-1", "-1.0", "unknown"}


def chosen_columns(columns: Mapping[str, str]) -> dict[str, str]:
    """The column that the user named for each role. A role may be given by any of its aliases."""
    roles = {alias: role for role, aliases in ALIASES.items() for alias in aliases}
    roles |= {role: role for role in _LABEL_ROLES}
    chosen: dict[str, str] = {}
    for alias, name in columns.items():
        if not (role := roles.get(column_key(alias))):
            raise InputError(f"--column: {alias!r} is not one of {listing([*ALIASES, *_LABEL_ROLES])}.")
        if column_key(chosen.setdefault(role, name)) != column_key(name):
            raise InputError(f"--column gives {role} both {chosen[role]} and {name}. Keep one.")
    for (role, name), (other_role, other) in combinations(chosen.items(), 2):
        # An image's name may well stand for its patient or its lesion, but a label stands for nothing else.
        if column_key(name) == column_key(other) and {role, other_role} & set(_LABEL_ROLES):
            raise InputError(f"--column gives {name} as both {role} and {other_role}. Keep one.")
    return chosen


def candidate_columns(chosen: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """The keys of the columns that may hold each role of ALIASES, with the user's choice first."""
    return {
        role: (column_key(chosen[role]), *aliases) if role in chosen else aliases
        for role, aliases in ALIASES.items()
    }


def chosen_label_columns(chosen: Mapping[str, str]) -> set[str]:
    return {column_key(chosen[role]) for role in _LABEL_ROLES if role in chosen}


def column_of(cells: pd.DataFrame, role: str, chosen: Mapping[str, str]) -> pd.Series:
    """A role's first column that has any values, with blanks for the unknown ones."""
    names = [chosen[role]] if role in chosen else headings(cells, ALIASES[role])
    columns = {name: cells[name].mask(cells[name].str.lower().isin(_UNKNOWN), "") for name in names}
    filled = [name for name, column in columns.items() if (column != "").any()]
    if not filled:
        return pd.Series("", index=cells.index, name=role)
    column = columns[filled[0]]
    if (
        column_key(filled[0]) in _SITE_LEVELS
    ):  # The archive spreads a site over levels, any of which may be blank.
        for name in filled:
            if column_key(name) in _SITE_LEVELS:
                column = column.mask(column == "", columns[name])
    return column


def without_metadata(cells: pd.DataFrame, chosen: Mapping[str, str]) -> pd.DataFrame:
    """The columns that may hold labels."""
    metadata = set().union(*candidate_columns(chosen).values()) - chosen_label_columns(chosen)
    return cells.drop(columns=headings(cells, metadata))


def roles_of(
    cells: pd.DataFrame, chosen: Mapping[str, str], name_columns: Sequence[str], vocabulary: Vocabulary
) -> dict[str, str]:
    """What each column is read as, of those that are read. Where it has two roles, the graver comes last."""
    by_key = {"image_type": "image_type", "tfrecord": "fold"}
    for role in *DESCRIBED_ROLES, "fold", "lesion_id", "patient_id":
        by_key[column_key(str(column_of(cells, role, chosen).name))] = role
    if by_key.keys() & set(_SITE_LEVELS):
        by_key = dict.fromkeys(_SITE_LEVELS, "site") | by_key
    by_key |= dict.fromkeys(("image_name", *name_columns), "image_name")
    by_key |= dict.fromkeys(chosen_label_columns(chosen), "label")
    labelling = [name for name in cells if is_label_column(name, vocabulary)]
    by_key = dict.fromkeys(map(column_key, labelling), "label") | by_key
    return {name: by_key[column_key(name)] for name in cells if column_key(name) in by_key}
