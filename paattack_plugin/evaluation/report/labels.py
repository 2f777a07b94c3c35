"""Names that tell a sample's models, victims and attacks apart, and their order in the tables."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

from ...files import name_hash
from ...runs.folder import as_flag
from ..store import AttackFolder, Run
from .samples import Figure

OF_ONE_MODEL = ("prototypes", "feature_layer", "inner_blocks", "draws", "step_rule")  # these follow the model
_SHORT_KEY = 6


class Labels:
    """A name stays as the user gave it, unless something else has it too."""

    def __init__(self, figures: Sequence[Figure]) -> None:
        self._models = _distinct((each.folder.encoder, each.run.model) for each in figures)
        self._defences = _distinct((name_hash(d), d["name"]) for each in figures if (d := each.victim.defence))
        self._namesakes: dict[Hashable, dict[str, str]] = defaultdict(dict)
        self._encoders: dict[str, set[str]] = defaultdict(set)
        self._rivals: dict[Hashable, dict[str, AttackFolder]] = defaultdict(dict)  # for one place in a victim's table
        self._namesake_attacks: dict[Hashable, dict[str, AttackFolder]] = defaultdict(dict)  # in any victim's
        for each in figures:
            self._namesakes[each.name, self.defence(each)].setdefault(each.victim.key, self.attacked(each))
            self._encoders[each.victim.key].add(each.folder.encoder)
            self._rivals[_place(each)][each.folder.id] = each.folder
            self._namesake_attacks[each.folder.name, each.folder.eps][each.folder.id] = each.folder

    def attacked(self, figure: Figure) -> str:
        return self._models[figure.folder.encoder, figure.run.model]

    def defence(self, figure: Figure) -> str | None:
        defence = figure.victim.defence
        return defence and self._defences[name_hash(defence), defence["name"]]  # type: ignore[return-value]

    def victim(self, figure: Figure) -> str:
        """Two models under one name, such as a fine-tuned one and its base, go by the encoder that was attacked."""
        namesakes = self._namesakes[figure.name, self.defence(figure)]
        model = namesakes[figure.victim.key]
        return (
            figure.name
            if len(namesakes) == 1
            else model
            if model.startswith(figure.name)
            else f"{figure.name} ({model})"
        )

    def attack(self, figure: Figure) -> str:
        folder = figure.folder
        remarks = _differences(
            folder, self._rivals[_place(figure)].values(), self._namesake_attacks[folder.name, folder.eps].values()
        )
        if figure.victim.defence and not figure.folder.defence:
            remarks.append("unaware")
        return self.on_model(figure.folder.name + (f" ({', '.join(remarks)})" if remarks else ""), figure)

    def on_model(self, label: str, figure: Figure) -> str:
        return label if len(self._encoders[figure.victim.key]) == 1 else f"{label} on {self.attacked(figure)}"


def _distinct(keys_and_names: Iterable[tuple[str, str]]) -> dict[tuple[str, str], str]:
    pairs = set(keys_and_names)
    shared = {name for key, name in pairs if any(name == other and key != its for its, other in pairs)}
    return {(key, name): f"{name} #{key[:_SHORT_KEY]}" if name in shared else name for key, name in pairs}


def _place(figure: Figure) -> Hashable:
    folder = figure.folder
    return figure.victim.key, folder.encoder, folder.name, folder.eps, bool(folder.defence)


def _differences(
    folder: AttackFolder, rivals: Collection[AttackFolder], namesakes: Collection[AttackFolder]
) -> list[str]:
    if folder.is_control:  # its images do not depend on them
        return []
    differing = [
        name
        for name in sorted({name for each in namesakes for name in each.options})
        if any(
            each.options.get(name) != folder.options.get(name)
            for each in (rivals if name in OF_ONE_MODEL else namesakes)
        )
    ]
    remarks = [f"{name} {_short(name, folder.options[name])}" for name in differing if name in folder.options]
    if sum(each.options == folder.options for each in rivals) > 1:
        remarks.append(f"for victim {(folder.victim or '')[-_SHORT_KEY:]}")
    return remarks


def _short(name: str, value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(as_flag(name, value)).strip("',")
    return text if len(text) < 20 else f"#{name_hash(value)[:_SHORT_KEY]}"


def places(runs: Iterable[Run]) -> dict[tuple[str, str], tuple[int, str]]:
    """A sort key for each attack, task and victim: its place within a command, whichever command came first."""
    found: dict[tuple[str, str], tuple[int, str]] = {}
    for run in runs:
        for kind, names in {"attack": run.attacks, "task": run.tasks, "victim": run.victims}.items():
            for place, name in enumerate(names):
                found[kind, name] = min(found.get((kind, name), (place, name)), (place, name))
    return found
