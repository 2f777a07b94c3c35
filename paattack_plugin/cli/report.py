"""Score an evaluation's stored answers and write its tables and report again, with no model."""

import argparse
from pathlib import Path

from . import options
from .evaluate import summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, metavar="DIR", help="the --out folder of `paattack evaluate`")


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation import rescore

    return options.finish(summary(rescore(arguments.out), arguments.out), [])
