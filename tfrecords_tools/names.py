"""The one rule by which the names of images, masks, features and scores match. docs/inputs.md states it."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.messages import warn

# Where one image is there in several formats, as in Kaggle's download, the earlier format wins.
READ_FORMATS = (".jpg", ".jpeg", ".png", ".bmp", ".dcm", ".dicom", ".jfif", ".jpe", ".tif", ".tiff", ".webp")
# These are found too, so that the user learns why they are of no use.
UNREAD_FORMATS = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".gif", ".dng", ".cr2", ".cr3", ".nef", ".arw")
FORMATS = READ_FORMATS + UNREAD_FORMATS
MASK_SUFFIXES = ("segmentation", "lesion", "mask", "seg", "gt")
_SMALL = "_downsampled"
_EXTENSIONS = re.compile(rf"({'|'.join(map(re.escape, FORMATS))}){{1,3}}$")

SameContent = Callable[[int, int], bool]  # whether the entries at two places of a list have the same bytes


def image_key(name: str) -> str:
    """What identifies an image: its name without letter case, extensions or `_downsampled`.

    macOS stores an accent apart from its letter, and a table stores them together. Both give one key.
    """
    return _key_with_suffix(name).removesuffix(_SMALL)


def stem_key(name: str) -> str:
    """The `image_key` of a name without its folders."""
    return image_key(name).rpartition("/")[2]


def distinct_keys(names: Iterable[str]) -> list[str]:
    """Each name's `image_key`, except that a list with both `a` and `a_downsampled` has two images."""
    keys = list(map(_key_with_suffix, names))
    present = set(keys)
    return [key if key.removesuffix(_SMALL) in present else key.removesuffix(_SMALL) for key in keys]


def require_distinct(names: Sequence[str], where: object) -> None:
    """Refuse a list that has an image twice, under any spellings."""
    spellings = defaultdict(list)
    for name, key in zip(names, distinct_keys(names), strict=True):
        spellings[key].append(name)
    repeated = [" and ".join(dict.fromkeys(same)) for same in spellings.values() if len(same) > 1]
    if repeated:
        raise InputError(
            f"{where} has repeated images: {listing(repeated)}. Keep one row for each. Letter case and "
            "extensions do not tell images apart."
        )


def twin_hint(missing: Sequence[str], names: Sequence[str]) -> str:
    """A sentence on the `missing` names that differ from another name only by `_downsampled`, if any do."""
    absent = set(missing)
    matched = {image_key(name): name for name in names if name not in absent}
    twins = [f"{matched[image_key(name)]} and {name}" for name in missing if image_key(name) in matched]
    if not twins:
        return ""
    return (
        f"The rows {listing(twins)} name one image, since {_SMALL} marks a smaller copy and only one of "
        "the two is there. Remove one row, or add the other. "
    )


def without_mask_suffix(name: str, suffix: str) -> str | None:
    """`a.png` for `a_mask.png` or `a-Mask.png`, where `suffix` is `mask`. None for a name that lacks it."""
    stem, found = re.subn(rf"(?<=[^/])[_\-. ]{suffix}(?=(\.\w+){{1,3}}$)", "", name, flags=re.IGNORECASE)
    return stem if found else None


def endings(key: str) -> list[str]:
    """A key with fewer and fewer of its folders: `a/b/c`, `b/c` and `c`."""
    parts = key.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def pair_names(
    names: Sequence[str],
    others: Sequence[str],
    where: str,
    *,
    cure: str = "Give both lists the same folders in their names.",
    same_content: SameContent | None = None,
    are_files: bool = False,
    shown: Sequence[str] | None = None,
    warn: bool = True,
) -> list[int | None]:
    """For each of `names`, the place in `others` of the same image, or None. No place is given twice.

    Folders serve to tell namesakes apart, and either list may have more of them. The order of the lists
    changes no pair. A name that fits two others, or an other that fits two names, raises an InputError.

    Args:
        names: The images that are wanted.
        others: The names among which they are looked up.
        where: What messages call `others`, such as a flag or a file.
        cure: The sentence that ends the message about an ambiguous name.
        same_content: If given, namesakes with the same content are one image.
        are_files: Whether `others` are files, among which spelling and format choose, as in Kaggle's folders.
        shown: What messages call each of `others`, if that is not its name.
        warn: Whether to warn of names that are paired although their folders differ.
    """
    pairing = _Pairing(names, others, where, cure, same_content, are_files, shown or others)
    places = pairing.places()
    if warn:
        pairing.warn_of_other_folders(places)
    return places


def _spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\\", "/").removeprefix("./"))


def _key_with_suffix(name: str) -> str:
    return _EXTENSIONS.sub("", _spelling(name).lower(), count=1)


class _Rank(NamedTuple):
    """How well a file fits a name. The lowest rank wins, and the fields count in this order."""

    unreadable: bool
    other_path: bool
    other_file_name: bool
    other_stem: bool
    format: int
    other_suffix: bool


class _Pairing:
    def __init__(
        self,
        names: Sequence[str],
        others: Sequence[str],
        where: str,
        cure: str,
        same_content: SameContent | None,
        are_files: bool,
        shown: Sequence[str],
    ) -> None:
        self.names = names
        self.others = others
        self.where = where
        self.cure = cure
        self.same_content = same_content
        self.are_files = are_files
        self.shown = shown
        self.keys = distinct_keys(names)
        # Where `names` tell `a_downsampled` from `a`, the others must be told apart in the same way.
        twins = {key.rpartition("/")[2] for key in self.keys if key.endswith(_SMALL)}
        self.other_keys = [
            key if key.rpartition("/")[2] in twins else key.removesuffix(_SMALL)
            for key in map(_key_with_suffix, others)
        ]
        self.others_by_ending = _by_ending(self.other_keys)

    def places(self) -> list[int | None]:
        found = {}
        for row, key in enumerate(self.keys):
            if key in self.others_by_ending:
                found[row] = self._best(row, self.others_by_ending[key])
        found = self._one_name_each(found)
        if len(found) < len(self.names):
            found |= self._with_fewer_folders(found)
        return [found.get(row) for row in range(len(self.names))]

    def _best(self, row: int, places: Sequence[int]) -> int:
        """The one of `places` that fits a name best."""
        if len(places) == 1:
            return places[0]
        if self.are_files:
            ranks = [self._rank(row, place) for place in places]
            best = min(ranks)
            places = [place for place, rank in zip(places, ranks, strict=True) if rank == best]
        else:
            places = [place for place in places if self.other_keys[place] == self.keys[row]] or places
        first, *namesakes = places
        for other in namesakes:
            if not (self.same_content and self.same_content(first, other)):
                raise self._two_others(row, first, other)
        return first

    def _rank(self, row: int, place: int) -> _Rank:
        name, other = _spelling(self.names[row]), _spelling(self.others[place])
        file_name, other_file_name = name.rpartition("/")[2], other.rpartition("/")[2]
        stem, dot, extension = other_file_name.rpartition(".")
        extension = dot + extension.lower()
        return _Rank(
            unreadable=extension in UNREAD_FORMATS,
            other_path=name != other,
            other_file_name=file_name != other_file_name,
            other_stem=file_name != stem,
            format=FORMATS.index(extension) if extension in FORMATS else len(FORMATS),
            other_suffix=_key_with_suffix(file_name) != _key_with_suffix(other_file_name),
        )

    def _one_name_each(self, found: dict[int, int]) -> dict[int, int]:
        """Where several names chose one place, only a name that spells out all its folders keeps it."""
        claims = Counter(found.values())
        rivals = defaultdict(list)
        for row, place in found.items():
            if claims[place] > 1:
                rivals[place].append(row)
        kept = {row: place for row, place in found.items() if claims[place] == 1}
        for place, rows in rivals.items():
            whole = [row for row in rows if self.keys[row] == self.other_keys[place]]
            if len(whole) != 1:
                raise self._two_names(rows[0], rows[1], place)
            kept[whole[0]] = place
        return kept

    def _with_fewer_folders(self, found: dict[int, int]) -> dict[int, int]:
        """Pair the remaining names by their longest ending that any other has."""
        shared = {}
        for row, key in enumerate(self.keys):
            ending = next((one for one in endings(key) if one in self.others_by_ending), None)
            if row not in found and ending is not None and ending != key:
                shared[row] = ending
        # Folders that agree for some images mean something, so others that differ are other images.
        folders_agree = any("/" in self.keys[row] for row in found) or any(
            "/" in ending and self._is_whole_key(ending) for ending in shared.values()
        )
        names_by_ending = _by_ending(self.keys)
        owners = {place: row for row, place in found.items()}
        paired = {}
        for row, ending in shared.items():
            places = self.others_by_ending[ending]
            if self._is_whole_key(ending):
                places = [place for place in places if self.other_keys[place] == ending]
            elif folders_agree or ending.isdigit():  # `train/1` and `test/1` are seldom one image.
                continue
            rivals = names_by_ending[ending]
            if any(rival in found for rival in rivals):
                continue
            if len(rivals) > 1:
                raise self._two_names(rivals[0], rivals[1], places[0])
            paired[row] = place = self._best(row, places)
            if owners.setdefault(place, row) != row:
                raise self._two_names(owners[place], row, place)
        return paired

    def _is_whole_key(self, ending: str) -> bool:
        return any(self.other_keys[place] == ending for place in self.others_by_ending[ending])

    def warn_of_other_folders(self, places: Sequence[int | None]) -> None:
        paired = {row: place for row, place in enumerate(places) if place is not None}
        rows = [
            row for row, place in paired.items() if _folders_differ(self.keys[row], self.other_keys[place])
        ]
        if rows:
            row = min(rows, key=self.names.__getitem__)
            warn(
                f"{self.where} has other folders for {counted(len(rows), 'name')}, so they are "
                f"matched without those: {self.names[row]} is taken for {self.shown[paired[row]]}."
            )

    def _two_others(self, row: int, place: int, other: int) -> InputError:
        first, second = sorted([self.shown[place], self.shown[other]])
        differ = ", which differ" if self.same_content else ""
        return InputError(
            f"In {self.where}, the image {self.names[row]} could be {first} or {second}{differ}. {self.cure}"
        )

    def _two_names(self, row: int, other: int, place: int) -> InputError:
        first, second = sorted([self.names[row], self.names[other]])
        return InputError(
            f"In {self.where}, {self.shown[place]} could be the image {first} or {second}. Give it the "
            "folders that tell which, or remove one of those rows if they are one image."
        )


def _folders_differ(key: str, other: str) -> bool:
    return key != other and key not in endings(other) and other not in endings(key)


def _by_ending(keys: Sequence[str]) -> dict[str, list[int]]:
    """For each ending, the places of the keys that have it."""
    places = defaultdict(list)
    for place, key in enumerate(keys):
        for ending in endings(key):
            places[ending].append(place)
    return dict(places)
