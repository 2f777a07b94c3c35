"""The attack folders of an evaluation: one for each attack, set of settings and attacked model."""

import sys
from functools import cached_property
from typing import Any, NamedTuple

from ...files import name_hash
from ...goals import Goal
from ...runs.dataset import AdversarialDataset, has_room_for_suffix, name_of
from ...runs.folder import Settings

NOISE = "noise"
_OF_THE_ENCODER = (
    "architecture",
    "resolution",
    "mean",
    "std",
    "activation",
    "weights",
    "exact_weights",
    "preprocessing",
)


def stated(settings: Settings) -> Settings:
    """Less those that are None, so that a new option leaves the keys of the folders that do not use it alone."""
    return {name: value for name, value in sorted(settings.items()) if value is not None}


def encoder_key(settings: Settings) -> str:
    return name_hash(stated({name: settings.get(name) for name in _OF_THE_ENCODER}))


class AttackedFile(NamedTuple):
    name: str  # in its folder
    digest: str
    linf: float
    seconds: float
    precision: str
    gradients: int
    signs: tuple[str, ...]


class AttackFolder:
    """Its settings file also holds a `condition`, whose fields are the attributes here."""

    def __init__(self, dataset: AdversarialDataset, header: dict[str, Any]) -> None:
        self.dataset = dataset
        self.settings: Settings = header["settings"]
        self.condition = condition = header["condition"]
        self.id: str = condition["id"]  # by which runs name it
        self.name: str = condition["name"]
        self.goal = Goal[condition["goal"]]
        self.encoder: str = condition["encoder"]
        self.victim: str | None = condition["victim"]  # the key of the one whose loss or captions it used
        self.task: str | None = condition["task"]  # whose questions it knew, if not every task's

    @property
    def eps(self) -> float:
        return self.settings["eps"]

    @property
    def defence(self) -> dict[str, Any] | None:
        return self.settings.get("defence")

    @property
    def is_control(self) -> bool:
        return self.name == NOISE

    @cached_property
    def options(self) -> Settings:
        """How it attacked, apart from the model, its defence and the budget."""
        own = {name: value for name, value in self.settings.items() if name not in (*_OF_THE_ENCODER, "defence", "eps")}
        return stated({**own, "task": self.task})

    @cached_property
    def files(self) -> dict[tuple[str, str, str | None], AttackedFile]:
        """By the photo's name and SHA-256, and the goal's digest."""
        steps, same = sum(self.settings["steps"]), sys.intern
        return {
            (same(each["source"]), same(each["source_sha256"]), each.get("label_sha256")): AttackedFile(
                same(name_of(each)),
                same(each["adversarial_sha256"]),
                each["linf"],
                each["seconds"],
                same(each["precision"]),
                each.get("gradients", steps),
                tuple(each.get("signs", ())),
            )
            for each in self.dataset.entries()
        }

    def forget_files(self) -> None:
        vars(self).pop("files", None)

    def name_for(self, photo: str, source: str, goal: str | None) -> str:
        """The photo's own, unless another image has that or may want it."""
        if known := self.files.get((photo, source, goal)):
            return known.name
        is_free = self.goal is not Goal.EACH_QUESTION and not self.dataset.record_path(photo).exists()
        key = name_hash(photo, source, goal)
        return next(filter(has_room_for_suffix, [*([photo] if is_free else []), f"{photo}.{key[:12]}", key]))
