"""The attack folders inside an evaluation, one for each attack and budget. Reading them needs no model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..checks import whole_levels
from ..runs.dataset import AdversarialDataset
from .layout import ATTACKS

NOISE = "noise"


@dataclass(frozen=True)
class AttackFolder:
    dataset: AdversarialDataset
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return self.dataset.root.name.rpartition("_eps")[0]

    @property
    def eps(self) -> float:
        return self.settings["eps"]

    @cached_property
    def rows(self) -> dict[str, dict[str, Any]]:
        return self.dataset.rows()

    def holds(self, names: Iterable[str], sources: Mapping[str, str]) -> bool:
        """Whether it has finished these images, from the photos that have these digests."""
        return all(name in self.rows and self.rows[name]["source_sha256"] == sources[name] for name in names)


def folder_of(out: Path, attack: str, eps: float) -> Path:
    return out / ATTACKS / f"{attack}_eps{whole_levels(eps)}"


def read_folders(out: Path, order: Iterable[str]) -> list[AttackFolder]:
    """All that `out` holds; first those named in `order`."""
    names = dict.fromkeys([*order, *sorted(path.name for path in (out / ATTACKS).glob("*_eps*"))])
    datasets = (AdversarialDataset(out / ATTACKS / name) for name in names)
    return [AttackFolder(dataset, settings) for dataset in datasets if (settings := dataset.settings())]


def clean_files(folders: Sequence[AttackFolder], sources: Mapping[str, str]) -> dict[str, Path]:
    """Each photo's clean file, from the first folder that has one, so that it stays the file that was asked about."""
    found = {name: next((each for each in folders if each.holds([name], sources)), None) for name in sources}
    return {name: folder.dataset.clean(name) for name, folder in found.items() if folder}
