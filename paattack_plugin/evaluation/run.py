"""The evaluation: try the victims on clean images, attack each image once, ask again, and write it all down."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ..box_scales import BOX_SCALES
from ..checks import check_choice, check_count
from ..defences import Defence, DefenceSpec
from ..encoders import Encoder
from ..files import StrPath
from ..prototypes import Prototypes
from ..runs import shards
from ..runs.lock import locked
from .candidates import Candidates
from .command import Command
from .conditions import AttackMaker, Conditions
from .report import Results, write_outputs
from .store import Store
from .tasks import Task
from .victims import as_victim, make_victim


def evaluate(
    images: StrPath | None,
    model: nn.Module | Encoder,
    tasks: Sequence[Task],
    *,
    out: StrPath,
    attacks: Sequence[str] | Mapping[str, AttackMaker] = ("pa",),
    eps: float | Sequence[float] = 2 / 255,
    prototypes: Prototypes | StrPath | None = None,
    victims: Mapping[str, Any] | None = None,
    defence: DefenceSpec = None,
    keep_size: bool = True,
    max_side: int | None = None,
    apgd_task: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    answer_batch_size: int | None = None,
    box_scale: str | None = None,
    figures: bool = False,
    model_name: str | None = None,
    **attack_options: Any,
) -> Results:
    """Add this evaluation to `out`, continuing whatever is there, and return what results.json holds.

    Arguments:
        images: a folder, or None where the tasks hold their pictures.
        model: whose encoder is attacked; also the victim, unless `victims` are given.
        attacks: names, or labels with a function called as `make(encoder, eps=..., seed=...)`.
        victims: by name, each a Victim, a model, or a function of lists of Pillow images and prompts.
        defence: stands before every victim, and the attacks go through it. By default the Encoder's own.
        keep_size: False is the paper's protocol, which brings each photo to the encoder's size first.
        max_side: larger photos are shrunk to this first, and are then the clean ones.
        apgd_task: the name of the task whose questions apgd attacks; by default the first.
        limit: the most images for each task.
        answer_batch_size: prompts answered together; by default it suits the device. It halves if memory runs out.
        box_scale: the scale of the victims' boxes; by default each model's own.
        attack_options: passed to every attack that takes them, such as `steps` or `precision`.
    """
    if not tasks or len({task.name for task in tasks}) != len(tasks):
        raise ValueError("Give at least one task, and each kind of task once.")
    for name, count in {"limit": limit, "max_side": max_side, "answer_batch_size": answer_batch_size}.items():
        if count is not None:
            check_count(name, count)
    if box_scale is not None:
        check_choice("box_scale", box_scale, BOX_SCALES)
    if victims is not None and not isinstance(victims, Mapping):
        raise TypeError('victims must map names to victims, such as {"my model": answer}.')
    store = Store(Path(out))
    with shards.process_group(), locked(store.root):
        candidates = Candidates(None if images is None else Path(images), tasks, store, limit, seed)
        encoder = _behind(Encoder.of(model), Defence.of(defence)).for_files(keep_size)
        model_name = model_name or getattr(encoder.model, "name_or_path", "") or type(encoder.model).__name__
        victims = victims or {model_name: make_victim(encoder.model, processor=encoder.processor)}
        victims = {name: as_victim(victim) for name, victim in victims.items()}
        loaded = None if prototypes is None else Prototypes.of(prototypes)
        conditions = Conditions(encoder, attacks, eps, loaded, {**attack_options, "seed": seed})
        protocol = {"keep_size": keep_size, "max_side": max_side, "seed": seed}
        command = Command(store, encoder, model_name, candidates, conditions, protocol, apgd_task, answer_batch_size)
        command.run(victims, box_scale, figures)
        return shards.on_leader(lambda: write_outputs(Store(store.root), tasks, keep_page=True))


def _behind(encoder: Encoder, defence: Defence | None) -> Encoder:
    if defence and encoder.defence and defence.settings() != encoder.defence.settings():
        raise ValueError(f"The Encoder has the defence {encoder.defence.name} already; give the defence in one place.")
    return encoder.with_defence(defence) if defence else encoder
