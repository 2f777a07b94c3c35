"""The files of an adversarial data set, and which of its images are finished."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..files import name_hash, sha256, write_bytes
from .folder import read_record

MANIFEST = "manifest.jsonl"
OUTPUTS = ("clean", "adversarial", "records", "figures", MANIFEST)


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

    def record(self, name: str) -> dict[str, Any] | None:
        """The image's manifest `row` and the attack's `trace`."""
        return read_record(self._record_path(name))

    def add(self, name: str, clean: bytes, adversarial: bytes, row: dict[str, Any], trace: dict[str, Any]) -> None:
        """The record goes first and vouches for the PNGs, so an image is done once its last file exists."""
        files = {"clean": (self.clean(name), clean), "adversarial": (self.adversarial(name), adversarial)}
        row = {"source": name, **row}
        for kind, (path, content) in files.items():
            row |= {kind: path.relative_to(self.root).as_posix(), f"{kind}_sha256": sha256(content)}
        write_bytes(self._record_path(name), json.dumps({"row": row, "trace": trace}).encode())
        for path, content in files.values():
            write_bytes(path, content)

    def is_done(self, name: str, source: Path) -> bool:
        record = self.record(name)
        return record is not None and record["row"]["source_sha256"] == source_digest(source) and self._intact(record)

    def write_manifest(self, failed: Collection[str] = ()) -> None:
        """One row for each finished image, except those whose source can no longer be read."""
        rows = sorted(self._rows(failed), key=lambda row: row["source"])
        write_bytes(self.root / MANIFEST, "".join(json.dumps(row) + "\n" for row in rows).encode())

    def _rows(self, failed: Collection[str]) -> Iterator[dict[str, Any]]:
        for path in (self.root / "records").glob("*.json"):
            record = read_record(path)
            if record is not None and record["row"]["source"] not in failed and self._intact(record):
                yield record["row"]

    def _intact(self, record: dict[str, Any]) -> bool:
        row = record["row"]
        paths = {"clean": self.clean(row["source"]), "adversarial": self.adversarial(row["source"])}
        return all(p.is_file() and sha256(p.read_bytes()) == row[f"{kind}_sha256"] for kind, p in paths.items())

    def _record_path(self, name: str) -> Path:
        return self.root / "records" / f"{name_hash(name)}.json"
