"""Writing an evaluation folder's results, in every form."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...files import StrPath, atomic_file, write_bytes, write_json
from ...metrics.srr import RESAMPLES
from ...runs import folder
from ...runs.lock import locked
from ..store import Run, Store, paths
from ..tasks import Task
from .answer_sets import AnswerReader, Block
from .gallery import gallery
from .page import render_page
from .samples import sort_into_samples
from .scoring import checks, score_sample
from .sections import Results, gaps, sections, victim_name
from .spreadsheet import render_csv
from .tex import render_tex
from .transcript import transcript

RESULTS_VERSION = 3


def rescore(out: StrPath, tasks: Sequence[Task] = ()) -> Results:
    """Score the answers stored in `out`, write its outputs again, and return what results.json holds.

    `tasks` is needed only for tasks of your own.
    """
    store = Store(Path(out))
    if not store.root.is_dir() or not (store.run_files() or folder.read_header(store.root, "evaluate")):
        raise ValueError(f"{out} holds no evaluation; give the --out folder of `paattack evaluate`.")
    with locked(store.root):
        store.claim()
        return write_outputs(store, tasks)


def write_outputs(store: Store, tasks: Sequence[Task], keep_page: bool = False) -> Results:
    """With `keep_page`, the page and the curves, which take longest, are not drawn again for the same results."""
    reader, out = AnswerReader(store, tasks), store.root
    shown = [(each, blocks) for each in sort_into_samples(store) if (blocks := list(reader.blocks(each)))]
    missing = {"missing": {name: list(found) for name, found in vars(reader.missing).items()}}
    if not shown:
        raise ValueError(" ".join([f"No attack in {out} has all its answers yet.", *gaps(missing)[-3:]]))
    latest, *earlier = [
        {**score_sample(blocks, each.run.protocol["seed"]), "settings": _settings(each.run, blocks)}
        for each, blocks in shown
    ]
    for scored, (sample, _) in zip(earlier, shown[1:], strict=True):
        latest["settings"]["attacks"] |= scored["settings"].pop("attacks")
        scored |= {
            "limit": sample.run.limit,
            "seed": sample.run.protocol["seed"],
            "differs_in": sample.differences(shown[0][0]),
        }
    run, blocks = shown[0][0].run, shown[0][1]
    entries = {block.task.name: block.entry for block in blocks}
    results = {
        "format_version": RESULTS_VERSION,
        **latest,
        "checks": checks([row for each in (latest, *earlier) for row in each["rows"]]),
        **missing,
        "earlier_samples": earlier,
        "left_out": {
            "guidance": sorted(run.guidance),
            "unreadable": sorted(run.unreadable),
            "not_found": {name: entry.not_found for name, entry in entries.items()},
            "rows": {name: entry.rows_left_out for name, entry in entries.items()},
        },
        "versions": run.versions,
    }
    results = json.loads(json.dumps(results))
    with atomic_file(out / paths.TRANSCRIPT) as file:
        file.writelines(line.encode() for block in blocks for line in transcript(block))
    write_bytes(out / paths.CSV, render_csv(results))
    write_bytes(out / paths.TEX, render_tex(results))
    if not (keep_page and (out / paths.REPORT).exists() and folder.read_record(out / paths.RESULTS) == results):
        write_bytes(out / paths.REPORT, render_page(results, gallery(out, blocks), _draw_curves(out, results)))
    write_json(out / paths.RESULTS, results)  # last, so that it vouches for the page
    return results


def _settings(run: Run, blocks: Sequence[Block]) -> dict[str, Any]:
    attacked = [each for block in blocks for each in block.attacked]
    folders = {each.figure.folder.dataset.root.name: each.figure.folder for each in attacked}
    stepping = [each for each in folders.values() if not each.is_control] or folders.values()
    return {
        "model": run.model,
        **run.protocol,
        "precision": " and ".join(sorted({file.precision for each in stepping for file in each.files.values()})),
        "projector_attacked": run.projector_attacked,
        "white_box": {each.label: task for each in attacked if (task := each.figure.folder.task)},
        "victims": {victim_name(block.names): block.victim.key for block in blocks},
        "tasks": {block.task.name: block.entry.files for block in blocks},
        "limit": run.limit,
        "bootstrap_resamples": RESAMPLES,
        "attacks": {name: each.settings for name, each in folders.items()},
    }


def _draw_curves(out: Path, results: Results) -> bytes | None:
    """With several budgets. Returns the PNG."""
    path = out / paths.CURVES
    if len({row["eps"] for row in results["rows"]}) < 2:
        for stale in (path, path.with_suffix(".pdf")):
            stale.unlink(missing_ok=True)
        return None
    from ...figure_files import save_png_and_pdf
    from .curves import score_curves

    save_png_and_pdf(score_curves([each for each in sections(results) if not each.sample]), path)
    return path.read_bytes()
