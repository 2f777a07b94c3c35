"""Claiming an output folder for one set of settings."""

import json
import platform
from collections.abc import Collection
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from ..files import PARTIAL_FILES, write_json
from ..images import find_images
from ..version import __version__

SETTINGS_FILE = "settings.json"
FORMAT_VERSION = 1
_LIBRARIES = {"torch", "torchattacks", "timm", "transformers", "open_clip_torch", "numpy", "pillow"}


def versions() -> dict[str, str]:
    found = {"paattack_plugin": __version__, "python": platform.python_version()}
    for library in sorted(_LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


def source_names(images: Path, out: Path, outputs: Collection[str]) -> list[str]:
    """The images' relative paths. None of them lies where outputs are written."""
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"{out} is a file; --out must be a folder.")
    source = images.resolve()
    if source == out.resolve() or any(source.is_relative_to((out / name).resolve()) for name in outputs):
        raise ValueError(f"Writing to {out} could overwrite the images in {images}; choose another folder.")
    beside_outputs = source.is_relative_to(out.resolve())
    return find_images(images, exclude=[out / name for name in outputs] if beside_outputs else [out])


def check_settings(out: Path, kind: str, settings: dict[str, Any], outputs: Collection[str]) -> None:
    """Refuse a folder that was started with other settings, or that holds someone else's files."""
    path = out / SETTINGS_FILE
    if not path.exists():
        if taken := [name for name in outputs if (out / name).exists()]:
            raise ValueError(f"{out} holds {taken[0]} but no {SETTINGS_FILE} of ours; choose another folder.")
        return
    stored = read_record(path)
    if stored is None or stored.get("format") != f"paattack-{kind}":
        raise ValueError(f"{path} is damaged or was not written by `paattack {kind}`; choose another folder.")
    if stored["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{out} was written by a newer release; upgrade paattack_plugin.")
    old, new = stored["settings"], json.loads(json.dumps(settings))
    if differing := [name for name in {**old, **new} if old.get(name) != new.get(name)]:
        listed = "; ".join(f"{name} was {old.get(name)}, now {new.get(name)}" for name in differing)
        raise ValueError(f"{out} was started with other settings ({listed}). Use those, or another folder.")


def claim(out: Path, kind: str, settings: dict[str, Any], outputs: Collection[str], **notes: Any) -> None:
    """Start or resume. `notes` and the versions are stored but may change between runs."""
    check_settings(out, kind, settings, outputs)
    for leftover in out.rglob(PARTIAL_FILES):
        leftover.unlink()
    if not (out / SETTINGS_FILE).exists():
        header = {"format": f"paattack-{kind}", "format_version": FORMAT_VERSION}
        write_json(out / SETTINGS_FILE, {**header, "settings": settings, **notes, "versions": versions()})


def read_record(path: Path) -> dict[str, Any] | None:
    """One of our JSON files, or None if it is missing or damaged and its work has to be redone."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return record if isinstance(record, dict) else None
