"""Finding the file that an annotation means."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

Key = str | int

_NUMBER = "[0-9]{1,18}"
_COCO_ID = re.compile(rf"(?:coco_\w+_)?({_NUMBER})")


def match_names(keys: Iterable[Key], names: Iterable[str]) -> dict[Key, str]:
    """The file of each key that has one, across letter case, Unicode form, separators and a missing extension.

    Either side may carry further folders in front. Raises where a key fits two files, or two images one file.
    """
    index = _Index(names)
    found: dict[Key, str] = {}
    claimed: dict[str, Key] = {}
    for key in dict.fromkeys(keys):
        if not (fitting := index.best_fits(str(key))):
            continue
        if len(fitting) > 1:
            raise ValueError(f"names the image {key}, which could be {fitting[0]} or {fitting[1]}")
        name = found[key] = fitting[0]
        other = claimed.setdefault(name, key)
        ours, theirs = _parts(str(key))[:-1], _parts(str(other))[:-1]
        if any(one != another for one, another in zip(ours[::-1], theirs[::-1], strict=False)):
            raise ValueError(f"names the images {other} and {key}, and both fit {name}; give the folder that has both")
        if len(ours) > len(theirs):
            claimed[name] = key
    return found


class _Index:
    def __init__(self, names: Iterable[str]) -> None:
        self.exact = dict.fromkeys(names)
        self.whole: dict[tuple[Key, ...], list[str]] = defaultdict(list)
        self.endings: dict[tuple[Key, ...], list[str]] = defaultdict(list)
        for name in self.exact:
            *folders, last = _parts(name)
            stem = posixpath.splitext(last)[0]
            coco_id = _COCO_ID.fullmatch(stem)
            for spelling in {last, stem, int(coco_id[1]) if coco_id else last}:
                self.whole[(*folders, spelling)].append(name)
                for start in range(len(folders) + 1):
                    self.endings[(*folders[start:], spelling)].append(name)

    def best_fits(self, key: str) -> list[str]:
        if key in self.exact:
            return [key]
        parts = _parts(key)
        # A number is a COCO id, unless its zeros in front spell out a name.
        if re.fullmatch(_NUMBER, key) and not (key != str(int(key)) and parts in self.endings):
            return self.endings.get((int(key),), [])
        shorter = (self.whole.get(parts[start:]) for start in range(1, len(parts)))
        return self.whole.get(parts) or self.endings.get(parts) or next(filter(None, shorter), [])


def _parts(name: str) -> tuple[str, ...]:
    folded = unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())
    return tuple(part for part in re.split(r"[/\\]", folded) if part not in ("", ".", "..")) or ("",)
