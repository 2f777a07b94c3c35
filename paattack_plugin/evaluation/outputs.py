"""Scoring all that an evaluation folder holds, and writing it down. No model runs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..files import StrPath, write_bytes, write_json
from ..metrics.srr import RESAMPLES, Bootstrap
from ..runs import folder
from ..runs.lock import locked
from . import layout
from .answer_sets import TaskAnswers, read_answers
from .attack_folders import NOISE, AttackFolder, clean_files, read_folders
from .ledger import Ledger
from .report import render_report
from .sample import Sample
from .scoring import score_sample
from .spreadsheet import render_csv
from .table import Results, attack_label, sections
from .tasks import Task
from .tex import render_tex

RESULTS_VERSION = 2
_Answers = tuple[Sample, list[TaskAnswers]]


def rescore(out: StrPath, tasks: Sequence[Task] = ()) -> Results:
    """Score the answers stored in `out`, write its outputs again, and return what results.json holds.

    `tasks` is needed only for tasks of your own.
    """
    out = Path(out)
    if not out.is_dir() or folder.read_header(out, "evaluate") is None:
        raise ValueError(f"{out} holds no evaluation; give the --out folder of `paattack evaluate`.")
    with locked(out):
        return write_outputs(out, tasks)


def write_outputs(out: Path, tasks: Sequence[Task]) -> Results:
    ledger = Ledger.read(out)
    folders = read_folders(out, ledger.attack_folders)
    shown = _samples_to_show(out, ledger, tasks, folders)
    if not shown:
        raise ValueError(f"No attack in {out} has all its answers yet; run `paattack evaluate` again to finish.")
    ledger.write(out)  # a version 1 folder's is read from the files that are about to be replaced
    scored = [score_sample(answers, Bootstrap(each.order, each.seed), ledger.white_box) for each, answers in shown]
    sample, answers = shown[0]
    results = {
        "format_version": RESULTS_VERSION,
        **scored[0],
        "earlier_samples": [
            {"limit": each.limit, "seed": each.seed, **scores} for (each, _), scores in zip(shown, scored, strict=True)
        ][1:],
        "left_out": {
            "guidance": sorted(sample.guidance),
            "unreadable": sorted(sample.unreadable),
            "not_found": {name: task.not_found for name, task in sample.tasks.items()},
        },
        "settings": _settings(ledger, shown),
        "versions": ledger.versions,
    }
    results = json.loads(json.dumps(results))
    lines = [line for each in answers for line in each.transcript()]
    write_bytes(out / layout.TRANSCRIPT, "".join(json.dumps(line) + "\n" for line in lines).encode())
    write_json(out / layout.RESULTS, results)
    write_bytes(out / layout.CSV, render_csv(results))
    write_bytes(out / layout.TEX, render_tex(results))
    files = {attack_label({"attack": each.name, "eps": each.eps}): each.dataset.adversarial for each in folders}
    clean = clean_files(folders, sample.sources)
    page = render_report(results, lines, {"clean": clean.__getitem__, **files}, _draw_curves(out, results))
    write_bytes(out / layout.REPORT, page)
    return results


def _samples_to_show(
    out: Path, ledger: Ledger, given: Sequence[Task], folders: Sequence[AttackFolder]
) -> list[_Answers]:
    """A victim keeps an earlier sample while that has a figure which no later one gives on all its images."""
    tasks = ledger.tasks(given)
    shown: list[_Answers] = []
    for sample in ledger.samples:
        answers = list(read_answers(out, sample, tasks, folders))
        replaced = _cells([each for later, found in shown for each in found if later.has(sample, each.task.name)])
        if victims := {victim for victim, _, _ in _cells(answers) - replaced}:
            shown.append((sample, [each for each in answers if each.victim in victims]))
    return shown


def _cells(answers: Sequence[TaskAnswers]) -> set[tuple[str, str, Path]]:
    return {(each.victim, each.task.name, attack.dataset.root) for each in answers for attack, _ in each.attacked}


def _settings(ledger: Ledger, shown: Sequence[_Answers]) -> dict[str, Any]:
    sample = shown[0][0]
    used = {each.dataset.root.name: each for _, answers in shown for task in answers for each, _ in task.attacked}
    attacks = [each for each in used.values() if each.name != NOISE] or list(used.values())
    shared = attacks[0].settings
    return {
        "model": ledger.model,
        "keep_size": shared["keep_size"],
        "max_side": shared.get("max_side"),
        "precision": " and ".join(sorted({row["precision"] for each in attacks for row in each.rows.values()})),
        "projector_attacked": ledger.projector_attacked,
        "white_box": {each.name: ledger.white_box[each.name] for each in attacks if each.name in ledger.white_box},
        "victims": sample.victims,
        "tasks": {name: task.files for name, task in sample.tasks.items()},
        "limit": sample.limit,
        "seed": sample.seed,
        "bootstrap_resamples": RESAMPLES,
        "attacks": {name: each.settings for name, each in used.items()},
    }


def _draw_curves(out: Path, results: Results) -> bytes | None:
    """With several budgets. Returns the PNG."""
    path = out / layout.CURVES
    if len({row["eps"] for row in results["rows"]}) < 2:
        for stale in (path, path.with_suffix(".pdf")):
            stale.unlink(missing_ok=True)
        return None
    from .. import plots
    from .curves import score_curves

    plots.save_png_and_pdf(score_curves([each for each in sections(results) if not each.sample]), path)
    return path.read_bytes()
