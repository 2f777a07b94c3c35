"""The files of an adversarial data set, and which of its images are finished. Reading needs no model."""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..files import name_hash, sha256, write_bytes
from .folder import read_header, read_record

MANIFEST = "manifest.jsonl"
OUTPUTS = ("clean", "adversarial", "records", "figures", MANIFEST)
FIGURE_VIEWS = ("images", "weights", "objective")


def source_digest(path: Path) -> str:
    """Empty for a file that cannot be read; open_image names the cause."""
    try:
        return sha256(path.read_bytes()) if path.is_file() else ""
    except OSError:
        return ""


@dataclass(frozen=True)
class AdversarialDataset:
    """An image's `name` is its path relative to the source folder, with its suffix."""

    root: Path

    def clean(self, name: str) -> Path:
        return self.root / "clean" / f"{name}.png"

    def adversarial(self, name: str) -> Path:
        return self.root / "adversarial" / f"{name}.png"

    def figure(self, name: str, view: str) -> Path:
        return self.root / "figures" / f"{name}.{view}.png"

    def record(self, name: str) -> dict[str, Any] | None:
        """The image's manifest `row` and the attack's `trace`."""
        return read_record(self._record_path(name))

    def add(self, name: str, clean: bytes, adversarial: bytes, row: dict[str, Any], trace: dict[str, Any]) -> None:
        """The record goes first and vouches for the PNGs, so an image is done once its last file exists."""
        files = {"clean": (self.clean(name), clean), "adversarial": (self.adversarial(name), adversarial)}
        row = {"source": name, **row}
        for kind, (path, content) in files.items():
            row |= {kind: path.relative_to(self.root).as_posix(), f"{kind}_sha256": sha256(content)}
        for view, suffix in itertools.product(FIGURE_VIEWS, (".png", ".pdf")):  # they show an earlier attempt
            if os.path.exists(stale := self.figure(name, view).with_suffix(suffix)):
                stale.unlink()
        write_bytes(self._record_path(name), json.dumps({"row": row, "trace": trace}).encode())
        for path, content in files.values():
            write_bytes(path, content)

    def forget(self, name: str) -> None:
        self._record_path(name).unlink()

    def is_done(self, name: str, expected: Mapping[str, Any]) -> bool:
        """Whether its files are whole, and its row has the `expected` values."""
        record = self.record(name)
        return (
            record is not None and all(record["row"].get(k) == v for k, v in expected.items()) and self._intact(record)
        )

    def settings(self) -> dict[str, Any] | None:
        """The settings as they were stored, or None if no attack was started here."""
        header = read_header(self.root, "attack")
        return header and header["settings"]

    def rows(self) -> dict[str, dict[str, Any]]:
        """The row of each finished image, by name and in order."""
        found = {record["row"]["source"]: record["row"] for record in self.records() if self._intact(record)}
        return dict(sorted(found.items()))

    def records(self) -> Iterator[dict[str, Any]]:
        """Every record, whether or not its image files are whole."""
        return filter(None, map(read_record, sorted((self.root / "records").glob("*.json"))))

    def write_manifest(self, is_listed: Callable[[str], bool]) -> None:
        lines = (json.dumps(row) + "\n" for name, row in self.rows().items() if is_listed(name))
        write_bytes(self.root / MANIFEST, "".join(lines).encode())

    def check_source(self, images: Path) -> None:
        """Refuse a second source folder. The first may have moved, which its photos' content shows."""
        first = (read_header(self.root, "attack") or {}).get("source") or ""
        if first == str(images.resolve()):
            return
        rows = [record["row"] for record in self.records()]
        same = sum(source_digest(images / row["source"]) == row["source_sha256"] for row in rows)
        # A folder that has moved may also have been edited; beside the first, only an exact copy will do.
        is_beside = bool(first) and Path(first).is_dir()
        has_more = is_beside and not all(Path(first, path.name).exists() for path in images.iterdir())
        if has_more or same < (len(rows) if is_beside else len(rows) / 2):
            found = "other files too" if same == len(rows) else f"only {same} of those {len(rows)}"
            raise ValueError(
                f"{self.root} holds the images of {first or 'another folder'}, and {images} has {found}. "
                "Give each source folder its own --out."
            )

    def _intact(self, record: dict[str, Any]) -> bool:
        row = record["row"]
        paths = {"clean": self.clean(row["source"]), "adversarial": self.adversarial(row["source"])}
        return all(p.is_file() and sha256(p.read_bytes()) == row[f"{kind}_sha256"] for kind, p in paths.items())

    def _record_path(self, name: str) -> Path:
        return self.root / "records" / f"{name_hash(name)}.json"
