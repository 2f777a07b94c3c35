"""Finding the file that an annotation means."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

Key = str | int

_COCO_ID = re.compile(r"(?:coco_\w+_)?([0-9]{1,18})")


def match_names(keys: Iterable[Key], names: Iterable[str]) -> dict[Key, str]:
    """The file of each key that has one, across letter case, Unicode form, separators and a missing extension.

    Either side may carry further folders in front. Raises where a key fits two files, or two images one file.
    """
    index: dict[Key, list[str]] = defaultdict(list)
    for name in names:
        last = _parts(name)[-1]
        stem = posixpath.splitext(last)[0]
        coco_id = _COCO_ID.fullmatch(stem)
        for spelling in {last, stem, int(coco_id[1]) if coco_id else last}:
            index[spelling].append(name)
    found: dict[Key, str] = {}
    claimed: dict[str, Key] = {}
    for key in dict.fromkeys(keys):
        if not (fitting := _best_fits(key, index)):
            continue
        if len(fitting) > 1:
            raise ValueError(f"names the image {key}, which could be {fitting[0]} or {fitting[1]}")
        name = found[key] = fitting[0]
        other = claimed.setdefault(name, key)
        if _shared_folders(str(key), str(other)) is None:
            raise ValueError(f"names the images {other} and {key}, and both fit {name}; give the folder that has both")
        claimed[name] = max(other, key, key=lambda each: len(_parts(str(each))))
    return found


def _best_fits(key: Key, index: dict[Key, list[str]]) -> list[str]:
    written = str(key)
    candidates = index.get(_parts(written)[-1], [])
    if re.fullmatch("[0-9]{1,18}", written) and not (candidates and written.startswith("0")):
        candidates = index.get(int(written), [])
    if written in candidates:
        return [written]
    depths = {name: depth for name in candidates if (depth := _shared_folders(name, written)) is not None}
    fitting = [name for name, depth in depths.items() if depth == max(depths.values())]
    spelled_out = [name for name in fitting if _parts(name) == _parts(written)]
    return spelled_out or fitting


def _shared_folders(first: str, second: str) -> int | None:
    """How many of the innermost folders both give, or None if they disagree on one."""
    pairs = list(zip(_parts(first)[-2::-1], _parts(second)[-2::-1], strict=False))
    return len(pairs) if all(one == other for one, other in pairs) else None


def _parts(name: str) -> list[str]:
    folded = unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())
    return [part for part in re.split(r"[/\\]", folded) if part not in ("", ".", "..")] or [""]
