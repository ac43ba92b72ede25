"""Finding a table's columns: by the known headings, by the user's `--column`, or by a name or pattern."""

import difflib
import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path

from tfrecords_tools._support.errors import InputError, listing

_KNOWN = tomllib.loads(Path(__file__).with_name("headings.toml").read_text(encoding="utf-8"))
ALIASES: dict[str, list[str]] = _KNOWN["roles"]
LABEL_HEADINGS: dict[str, list[str]] = _KNOWN["labels"]
OTHER_NAME_COLUMNS: list[str] = _KNOWN["other_image_names"]
_LABEL_ROLES = ("target", "diagnosis")


def column_key(name: str) -> str:
    """`Patient ID`, `patient-id` and `patient_id` are one column."""
    return re.sub(r"[\s_\-.]+", "_", name.strip().lower())


def headings(cells: Iterable[str], keys: Iterable[str]) -> list[str]:
    """A table's own spelling of each of these `column_key`s that it has, in their order."""
    by_key = {column_key(heading): heading for heading in cells}
    return [by_key[key] for key in keys if key in by_key]


def heading(cells: Iterable[str], *keys: str) -> str:
    """The first of `headings`, or nothing."""
    return next(iter(headings(cells, keys)), "")


def column_flag(role: str, name: str) -> str:
    """The flag as it is typed in a shell."""
    return f"--column {shlex.quote(f'{role}={name}')}"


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
        role: (column_key(chosen[role]), *aliases) if role in chosen else tuple(aliases)
        for role, aliases in ALIASES.items()
    }


def chosen_label_columns(chosen: Mapping[str, str]) -> set[str]:
    return {column_key(chosen[role]) for role in _LABEL_ROLES if role in chosen}


def _find_column(wanted: str, names: Sequence[str], flag: str, where: str) -> str:
    """The heading that `wanted` means, whatever its letter case. `flag` and `where` are for the message."""
    if found := heading(names, column_key(wanted)):
        return found
    raise InputError(f"{flag} {wanted}: there is no such column in {where}. {_nearest(wanted, names)}")


def find_columns(wanted: Sequence[str], names: Sequence[str], flag: str, where: str) -> list[str]:
    """The headings that some names or patterns mean, in the order of `names`."""
    found: set[str] = set()
    for name in wanted:
        if "*" not in name and "?" not in name:
            found.add(_find_column(name, names, flag, where))
        elif fitting := matching(name, names):
            found.update(fitting)
        else:
            raise InputError(f"{flag} {name}: no column in {where} fits. {_nearest(name, names)}")
    return [name for name in names if name in found]


def matching(wanted: str, names: Sequence[str]) -> list[str]:
    """The heading of that very name, such as `Itchy?`, or else those that fit it as a pattern of * and ?."""
    if found := heading(names, column_key(wanted)):
        return [found]
    pattern = re.escape(column_key(wanted)).replace(r"\*", ".*").replace(r"\?", ".")
    return [name for name in names if re.fullmatch(pattern, column_key(name))]


def _nearest(wanted: str, names: Sequence[str]) -> str:
    by_key = {column_key(name): name for name in names}
    key = column_key(wanted).strip("*?_")
    close = difflib.get_close_matches(key, by_key, 3) + sorted(one for one in by_key if key and key in one)
    if close:
        return f"The nearest names are: {listing(by_key[one] for one in dict.fromkeys(close))}."
    return f"The columns are: {listing(names, 30)}." if len(names) else "There are none."
