"""The evaluation: attack each image once, ask each victim, score, and write it all down."""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from ..attacks import EncoderAttack, make_attack
from ..budget import whole_levels
from ..checks import check_count, check_pixel_amount
from ..encoders import Encoder
from ..files import StrPath, sha256, write_bytes, write_json
from ..metrics.srr import RESAMPLES
from ..prototypes import Prototypes
from ..runs import dataset, folder, shards
from ..runs.attack_run import attack_files, file_budget, run_settings
from .answers import AnswerStore
from .asking import ask_victim
from .report import render_report
from .sample import Sample, draw_sample
from .scoring import Condition, TaskQuestions, image_sets, score_condition, transcript
from .table import Results
from .tasks import Task
from .victims import TransformersVictim, Victim

OUTPUTS = ("images", "answers", "answers.jsonl", "results.json", "report.html")
RESULTS_VERSION = 1
AttackMaker = Callable[..., EncoderAttack]


def evaluate(
    images: StrPath,
    model: nn.Module | Encoder,
    tasks: Sequence[Task],
    *,
    out: StrPath,
    attacks: Sequence[str] | Mapping[str, AttackMaker] = ("pa",),
    eps: float | Sequence[float] = 2 / 255,
    prototypes: Prototypes | StrPath | None = None,
    victims: Mapping[str, Victim] | None = None,
    limit: int | None = None,
    seed: int = 0,
    answer_batch_size: int = 8,
    figures: bool = False,
    model_name: str | None = None,
    **attack_options: Any,
) -> Results:
    """Write the evaluation to `out`, continuing whatever is there, and return what results.json holds.

    Arguments:
        model: whose encoder is attacked; also the victim, unless `victims` are given.
        attacks: names, or labels with a function called as `make(encoder, eps=..., seed=...)`.
        victims: by name, each called as `victim(images, prompts)` with lists of Pillow images and strings.
        limit: the most images for each task.
        attack_options: passed to every attack that takes them, such as `steps` or `precision`.
    """
    images, out = Path(images), Path(out)
    if not tasks or len({task.name for task in tasks}) != len(tasks):
        raise ValueError("Give at least one task, and each kind of task once.")
    if limit is not None:
        check_count("limit", limit)
    check_count("answer_batch_size", answer_batch_size)
    if victims is not None and not (isinstance(victims, Mapping) and all(map(callable, victims.values()))):
        raise TypeError('victims must map names to callables, such as {"my model": answer}.')
    names = folder.source_names(images, out, OUTPUTS)
    matched = [task.match(names) for task in tasks]
    encoder = Encoder.of(model)
    model_name = model_name or getattr(encoder.model, "name_or_path", "") or type(encoder.model).__name__
    victims = victims or {model_name: TransformersVictim(encoder.model)}
    loaded = None if prototypes is None else Prototypes.of(prototypes)
    conditions = _conditions(encoder, attacks, eps, loaded, out, {**attack_options, "seed": seed})
    used = [loaded, *(getattr(condition.attack, "prototypes", None) for condition in conditions)]
    guidance = {image.content_hash for each in used if each for image in each.guidance}

    with shards.process_group():
        sample = shards.on_leader(lambda: draw_sample(images, matched, encoder, guidance, limit, seed))
        shards.on_leader(lambda: _claim(out, conditions))
        questions = list(zip(tasks, sample.questions, strict=True))
        if shards.is_leader():
            _announce(sample, questions, [len(found) for found in matched])
        for each in conditions:
            root = each.dataset.root
            if failed := attack_files(each.attack, images, sample.names, root, figures=figures, model_name=model_name):
                raise OSError(f"{failed[0]} became unreadable during the run; run the command again.")
        stores = {
            name: ask_victim(name, victim, out / "answers", conditions, questions, answer_batch_size)
            for name, victim in victims.items()
        }
        shards.gather(None)  # wait for every process's answers
        settings = {
            "model": model_name,
            "victims": {name: store.victim_key for name, store in stores.items()},
            "tasks": {task.name: {file.name: sha256(file.read_bytes()) for file in task.files} for task in tasks},
            "limit": limit,
            "seed": seed,
            "bootstrap_resamples": RESAMPLES,
        }
        return shards.on_leader(lambda: _write(out, settings, sample, stores, conditions, questions))


def _conditions(
    encoder: Encoder,
    attacks: Sequence[str] | Mapping[str, AttackMaker],
    eps: float | Sequence[float],
    prototypes: Prototypes | None,
    out: Path,
    options: dict[str, Any],
) -> list[Condition]:
    if not isinstance(attacks, Mapping):
        names = [attacks] if isinstance(attacks, str) else attacks
        attacks = {name: partial(make_attack, name, prototypes=prototypes) for name in names}
    makers: dict[str, AttackMaker] = {"noise": partial(make_attack, "noise"), **attacks}
    for name in makers:
        if name == "clean" or not re.fullmatch(r"\w[\w .,=+-]*", name):
            raise ValueError(f"The attack label {name!r} names a folder; use letters, digits and . , = + -")
    budgets = [file_budget(check_pixel_amount("eps", each)) for each in (eps if isinstance(eps, Sequence) else [eps])]
    return [
        Condition(
            name,
            make(encoder, eps=budget, **options),
            dataset.AdversarialDataset(out / "images" / f"{name}_eps{whole_levels(budget)}"),
        )
        for budget in dict.fromkeys(budgets)
        for name, make in makers.items()
    ]


def _claim(out: Path, conditions: Sequence[Condition]) -> None:
    for each in conditions:  # all of them now, not hours into the run
        folder.check_settings(each.dataset.root, "attack", run_settings(each.attack), dataset.OUTPUTS)
    folder.claim(out, "evaluate", asdict(conditions[0].attack.encoder.identity(weights=True)), OUTPUTS)


def _announce(sample: Sample, questions: TaskQuestions, available: Sequence[int]) -> None:
    lines = [f"Skipped {cause}" for cause in sample.unreadable.values()]
    if sample.guidance:
        lines.append(f"Left out {len(sample.guidance)} guidance images, such as {sample.guidance[0]}.")
    for (task, chosen), count in zip(questions, available, strict=True):
        lines.append(f"{task.name}: evaluating {len(chosen)} of the {count} images that have annotations.")
    print(*lines, sep="\n", file=sys.stderr)


def _write(
    out: Path,
    settings: dict[str, Any],
    sample: Sample,
    stores: Mapping[str, AnswerStore],
    conditions: Sequence[Condition],
    questions: TaskQuestions,
) -> Results:
    scored = [
        score_condition(victim, store, condition, questions, settings["seed"])
        for victim, store in stores.items()
        for condition in conditions
    ]
    results = {
        "format_version": RESULTS_VERSION,
        "rows": [row for rows, _ in scored for row in rows],
        "averages": [average for _, average in scored],
        "left_out": {"guidance": sorted(sample.guidance), "unreadable": sorted(sample.unreadable)},
        "settings": {
            **settings,
            "attacks": {each.dataset.root.name: run_settings(each.attack) for each in conditions},
        },
        "versions": folder.versions(),
    }
    lines = [line for victim, store in stores.items() for line in transcript(victim, store, conditions, questions)]
    write_bytes(out / "answers.jsonl", "".join(json.dumps(line) + "\n" for line in lines).encode())
    write_json(out / "results.json", results)
    write_bytes(out / "report.html", render_report(results, lines, image_sets(conditions)))
    return json.loads(json.dumps(results))
