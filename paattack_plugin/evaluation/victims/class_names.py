"""Matching the names that users give their classes with a classifier's outputs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..tasks.class_words import SYNSET, imagenet_info


@dataclass(frozen=True)
class Output:
    label: str = ""  # as the model gives it; commas part its synonyms
    code: str = ""  # such as a WordNet id


def outputs_of(model: Any) -> list[Output]:
    """What a timm or transformers classifier says about its outputs."""
    from timm.data import infer_imagenet_subset

    config = getattr(model, "pretrained_cfg", None)
    if config is None:
        labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
        count, config = len(labels), {"label_names": labels}
    else:
        count = model.num_classes
    subset = infer_imagenet_subset({"num_classes": count})
    imagenet = [Output(imagenet_info().label_name_to_description(c), c) for c in _synsets(subset)] if subset else []
    names = config.get("label_names")
    if not names or len(names) != count:  # a new head leaves the old names behind
        return imagenet or [Output()] * count
    names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
    described = config.get("label_descriptions")
    outputs = [
        Output(described.get(name, name), name) if isinstance(described, dict) else Output(name) for name in names
    ]
    agreeing = sum(
        _synonyms(ours.label)[0] in _synonyms(its.label) for ours, its in zip(outputs, imagenet, strict=False)
    )
    if agreeing > 0.9 * count:
        return [Output(ours.label, its.code) for ours, its in zip(outputs, imagenet, strict=True)]
    return outputs


def match_classes(classes: Sequence[str], outputs: Sequence[Output], model_name: str) -> list[int]:
    """Each class's output. Numbers are indices from 0, unless they are the model's own labels."""
    tiers: list[dict[str, set[int]]] = [defaultdict(set) for _ in range(3)]
    for index, output in enumerate(outputs):
        synonyms = _synonyms(output.label)
        for tier, names in zip(tiers, ([output.code, output.label], synonyms[:1], synonyms), strict=True):
            for name in filter(None, names):
                tier[_plain(name)].add(index)
    if all(map(str.isdecimal, classes)) and not all(name in tiers[0] for name in classes):
        tiers = [{name: {int(name)} for name in classes if int(name) < len(outputs)}]

    def candidates(name: str) -> list[int]:
        keys = [_plain(name), *SYNSET.findall(name)]
        return sorted(next((tier[key] for tier in tiers for key in keys if key in tier), ()))

    found = [candidates(name) for name in classes]
    advice = f"Use its labels, or indices from 0 to {len(outputs) - 1}, or pass ClassifierVictim(model, labels=...)."
    if unknown := [name for name, indices in zip(classes, found, strict=True) if not indices]:
        known = f"Its labels are like {outputs[0].label!r}." if outputs[0].label else "It does not name its outputs."
        raise ValueError(
            f"{model_name} has no output for {len(unknown)} of the classes, such as {unknown[0]!r}. {known} {advice}"
        )
    taken: dict[int, str] = {}
    for name, (index, *others) in zip(classes, found, strict=True):
        if others:
            raise ValueError(f"The class {name!r} could be output {index} or {others[0]} of {model_name}. {advice}")
        if index in taken:
            raise ValueError(f"The classes {taken[index]!r} and {name!r} are both output {index} of {model_name}.")
        taken[index] = name
    return list(taken)


def _synonyms(label: str) -> list[str]:
    return [_plain(name) for name in label.split(",")]


def _plain(name: str) -> str:
    return " ".join(re.split(r"[\s_,-]+", name.casefold())).strip()


def _synsets(subset: str) -> list[str]:
    return imagenet_info(subset).label_names()
