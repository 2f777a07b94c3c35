"""The settings file of an output folder."""

import json
import platform
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from ..files import PARTIAL_FILES, write_json
from ..version import __version__

SETTINGS_FILE = "settings.json"
FORMAT_VERSION = 3
_LIBRARIES = {"torch", "torchattacks", "timm", "transformers", "open_clip_torch", "numpy", "pillow"}
Settings = dict[str, Any]


@cache
def versions() -> dict[str, str]:
    found = {"paattack_plugin": __version__, "python": platform.python_version()}
    for library in sorted(_LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


def source_names(images: Path, out: Path, outputs: Collection[str]) -> list[str]:
    """The images' relative paths. None of them lies where outputs are written."""
    from ..images import find_images  # loads torch, which reading a folder does without

    source = images.resolve()
    if source == out.resolve() or any(source.is_relative_to((out / name).resolve()) for name in outputs):
        raise ValueError(f"Writing to {out} could overwrite the images in {images}; choose another folder.")
    beside_outputs = source.is_relative_to(out.resolve())
    return find_images(images, exclude=[out / name for name in outputs] if beside_outputs else [out])


def check_is_ours(out: Path, kind: str, outputs: Collection[str]) -> None:
    if read_header(out, kind) is None and (taken := [name for name in outputs if (out / name).exists()]):
        raise ValueError(f"{out} holds {taken[0]} but no {SETTINGS_FILE} of ours; choose another folder.")


def check_same_settings(out: Path, old: Settings, new: Settings) -> None:
    old, new = json.loads(json.dumps([old, new]))
    if old.get("keep_size") != new.get("keep_size"):  # other settings follow from it, and would only confuse
        flag = "--keep-size" if old.get("keep_size") else "--no-keep-size (keep_size=False)"
        raise ValueError(f"{out} was started with the other protocol. Continue it with {flag}, or use another folder.")
    if differing := list(_differences(old, new)):
        raise ValueError(
            f"{out} was started with other settings ({'; '.join(differing)}). Use those, or another folder."
        )


def _differences(old: Settings, new: Settings) -> Iterator[str]:
    for name in {**old, **new}:
        before, now = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from (f"{name}.{difference}" for difference in _differences(before, now))
        elif before != now:
            yield f"{name} was {as_flag(name, before)}, now {as_flag(name, now)}"


def as_flag(name: str, value: Any) -> Any:
    """As it is typed on the command line."""
    if name == "eps" and value:
        return f"{value * 255:g}/255"
    if name == "steps" and value:
        return ",".join(map(str, value)) if len(value) > 1 else f"'{value[0]},'"
    return value


def remove_leftovers(out: Path, outputs: Collection[str]) -> None:
    """Of a command that was killed while it wrote. Only under the folder's lock."""
    for leftover in [*out.glob(PARTIAL_FILES), *(p for name in outputs for p in (out / name).rglob(PARTIAL_FILES))]:
        leftover.unlink()


def write_header(out: Path, kind: str, settings: Settings, **notes: Any) -> None:
    """`notes` decide no result. One that is None stays as it was."""
    started = read_header(out, kind) or {"format": f"paattack-{kind}", "versions": versions()}
    notes = {name: note for name, note in notes.items() if note is not None}
    write_json(out / SETTINGS_FILE, {**started, "format_version": FORMAT_VERSION, "settings": settings, **notes})


def read_header(out: Path, kind: str) -> dict[str, Any] | None:
    """All of the folder's settings file, or None if nothing was started there."""
    path = out / SETTINGS_FILE
    if not path.exists():
        return None
    stored = read_record(path)
    if stored is None or stored.get("format") != f"paattack-{kind}":
        raise ValueError(f"{path} is damaged or was not written by `paattack {kind}`; choose another folder.")
    if stored["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{out} was written by a newer release; upgrade paattack_plugin.")
    return stored


def read_record(path: Path) -> dict[str, Any] | None:
    """One of our JSON files, or None if it is missing or damaged and its work has to be redone."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return record if isinstance(record, dict) else None
