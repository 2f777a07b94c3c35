"""The files of an attack folder, and which of its images are finished. Reading needs no model."""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..files import Digests, link, name_hash, sha256, write_bytes
from .folder import read_header, read_record

MANIFEST = "manifest.jsonl"
OUTPUTS = ("clean", "adversarial", "records", "figures", MANIFEST)
FIGURE_VIEWS = ("images", "weights", "objective")
_LONGEST_FILE_NAME = 255  # bytes, on the usual file systems

Entry = dict[str, Any]  # a line of the manifest


def name_of(entry: Entry) -> str:
    return entry["adversarial"].removeprefix("adversarial/").removesuffix(".png")


def has_room_for_suffix(name: str) -> bool:
    return len(os.fsencode(f"{Path(name).name}.png")) <= _LONGEST_FILE_NAME


@dataclass(frozen=True)
class AdversarialDataset:
    """An image's `name` is its path relative to the source folder, with its suffix."""

    root: Path
    digests: Digests = field(default_factory=Digests)

    def clean(self, name: str) -> Path:
        return self.root / "clean" / f"{name}.png"

    def adversarial(self, name: str) -> Path:
        return self.root / "adversarial" / f"{name}.png"

    def figure(self, name: str, view: str) -> Path:
        return self.root / "figures" / f"{name}.{view}.png"

    def record(self, name: str) -> dict[str, Any] | None:
        """The image's manifest `row` and the attack's `trace`."""
        return read_record(self.record_path(name))

    def record_path(self, name: str) -> Path:
        return self.root / "records" / f"{name_hash(name)}.json"

    def add(self, name: str, clean: bytes | Path, adversarial: bytes | Path, entry: Entry, trace: Any) -> None:
        """A path is linked to. The record goes first and vouches for the PNGs, so the last file finishes the image."""
        files = {"clean": (self.clean(name), clean), "adversarial": (self.adversarial(name), adversarial)}
        entry = {"source": name, **entry}
        for kind, (path, content) in files.items():
            digest = self.digests.of(content) if isinstance(content, Path) else sha256(content)
            entry |= {kind: path.relative_to(self.root).as_posix(), f"{kind}_sha256": digest}
        for view, suffix in itertools.product(FIGURE_VIEWS, (".png", ".pdf")):  # they show an earlier attempt
            if os.path.exists(stale := self.figure(name, view).with_suffix(suffix)):
                stale.unlink()
        write_bytes(self.record_path(name), json.dumps({"row": entry, "trace": trace}).encode())
        for kind, (path, content) in files.items():
            if isinstance(content, Path):
                link(content, path)
            else:
                write_bytes(path, content)
            self.digests.note(path, entry[f"{kind}_sha256"])

    def is_done(self, name: str, expected: Mapping[str, Any], clean: Path | None = None) -> bool:
        """Whether its files are whole, and its entry has the `expected` values. `clean` replaces a lost clean file."""
        record = self.record(name)
        if record is None or any(record["row"].get(key) != value for key, value in expected.items()):
            return False
        if clean and self.digests.of(clean) == record["row"]["clean_sha256"] != self.digests.of(self.clean(name)):
            link(clean, self.clean(name))
        return self._is_whole(record["row"])

    def settings(self) -> dict[str, Any] | None:
        """The settings as they were stored, or None if no attack was started here."""
        header = read_header(self.root, "attack")
        return header and header["settings"]

    def rows(self) -> dict[str, Entry]:
        """The entry of each finished image, by name and in order."""
        entries = (record["row"] for record in self.records())
        return dict(sorted((name_of(entry), entry) for entry in entries if self._is_whole(entry)))

    def records(self) -> Iterator[dict[str, Any]]:
        """Every record, whether or not its image files are whole."""
        return filter(None, map(read_record, sorted((self.root / "records").glob("*.json"))))

    def entries(self) -> Iterator[Entry]:
        """Of every image that was ever finished, quickly: only the records that the manifest lacks are opened."""
        unlisted = set(os.listdir(self.root / "records")) if (self.root / "records").is_dir() else set()
        with suppress(FileNotFoundError), (self.root / MANIFEST).open("rb") as manifest:
            for line in manifest:
                with suppress(ValueError, KeyError):
                    unlisted.discard(f"{name_hash(name_of(entry := json.loads(line)))}.json")
                    yield entry
        records = (read_record(self.root / "records" / name) for name in sorted(unlisted) if name.endswith(".json"))
        yield from (record["row"] for record in records if record)

    def write_manifest(self, is_listed: Callable[[str], bool] = lambda _: True) -> None:
        lines = (json.dumps(entry) + "\n" for name, entry in self.rows().items() if is_listed(name))
        write_bytes(self.root / MANIFEST, "".join(lines).encode())

    def check_source(self, images: Path) -> None:
        """Refuse a second source folder. The first may have moved, which its photos' content shows."""
        first = (read_header(self.root, "attack") or {}).get("source") or ""
        if first == str(images.resolve()):
            return
        entries = [record["row"] for record in self.records()]
        same = sum(self.digests.of(images / entry["source"]) == entry["source_sha256"] for entry in entries)
        # A folder that has moved may also have been edited; beside the first, only an exact copy will do.
        is_beside = bool(first) and Path(first).is_dir()
        has_more = is_beside and not all(Path(first, path.name).exists() for path in images.iterdir())
        if has_more or same < (len(entries) if is_beside else len(entries) / 2):
            found = "other files too" if same == len(entries) else f"only {same} of those {len(entries)}"
            raise ValueError(
                f"{self.root} holds the images of {first or 'another folder'}, and {images} has {found}. "
                "Give each source folder its own --out."
            )

    def _is_whole(self, entry: Entry) -> bool:
        return all(
            self.digests.of(self.root / entry[kind]) == entry[f"{kind}_sha256"] for kind in ("clean", "adversarial")
        )
