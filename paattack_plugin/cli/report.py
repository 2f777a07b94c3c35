"""Score an evaluation's stored answers and write its tables and report again, with no model."""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..files import printable
from . import options

UNDER_THE_GATE = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, metavar="DIR", help="the --out folder of `paattack evaluate`")
    add_gate(parser)


def add_gate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-under",
        type=_score,
        metavar="SCORE",
        help=f"exit with status {UNDER_THE_GATE} if a task's lowest attacked score is under this, from 0 to 100",
    )


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation.report import rescore

    return finish(rescore(arguments.out), arguments, [])


def finish(results: dict[str, Any], arguments: argparse.Namespace, unreadable: Sequence[str]) -> int:
    """Print the tables, and give the exit status."""
    from ..evaluation.report import format_tables
    from ..evaluation.signs import OF_MASKING
    from ..evaluation.store.paths import REPORT
    from ..runs import shards

    status = options.finish(f"{format_tables(results)}\n\nReport: {printable(arguments.out / REPORT)}", unreadable)
    if arguments.fail_under is None or not shards.is_leader():
        return status
    if failures := list(_under(results["rows"], arguments.fail_under)):
        print(*(f"paattack: {printable(each)}" for each in failures), sep="\n", file=sys.stderr)
        return UNDER_THE_GATE
    if results["missing"]["figures"]:
        raise ValueError(
            "--fail-under cannot pass a folder that lacks figures; finish or delete the attacks named above."
        )
    if masked := sorted({name for row in results["rows"] for name in row["signs"] if name in OF_MASKING}):
        raise ValueError(f"--fail-under cannot pass a figure on which the check {masked[0]} fired; see the table.")
    if where := next(_without_white_box(results["rows"]), None):
        raise ValueError(
            f"--fail-under cannot pass {where}: no white-box attack ran there, so the score may be far lower. "
            "Run --attack auto, which needs that victim as a local --model."
        )
    return status


def _under(rows: Sequence[dict[str, Any]], gate: float) -> Iterator[str]:
    from ..evaluation.report.sections import attack_label, victim_name

    for task in dict.fromkeys(row["task"] for row in rows):
        lowest = min((row for row in rows if row["task"] == task), key=lambda row: row["adversarial"])
        if lowest["adversarial"] < gate:
            where = f"for {victim_name(lowest)} under {attack_label(lowest)}"
            yield f"{task} is {lowest['adversarial']:.1f} {where}, below {gate:g}."


def _without_white_box(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    from ..evaluation.report.sections import levels, victim_name

    places = [(f"{victim_name(row)} on {row['task']} at {levels(row)}/255", row["threat"]) for row in rows]
    return (place for place, _ in places if (place, "white-box") not in places)


def _score(text: str) -> float:
    try:
        score = float(text)
    except ValueError:
        score = math.nan
    if not 0 <= score < math.inf or 0 < score < 1:
        raise argparse.ArgumentTypeError(f"scores run from 0 to 100, so write one such as 40, not {text!r}.")
    return score
