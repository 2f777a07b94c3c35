"""The `paattack` command. Exit status: 0 done, 1 some images failed, 2 stopped by an error."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..runs import shards
from ..version import __version__
from . import attack, demo, evaluate, prototypes


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="paattack", description="PA-Attack on the vision encoders of vision-language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, prototypes, attack, evaluate):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        with shards.process_group():
            return arguments.run(arguments)
    except (ValueError, TypeError, RuntimeError, OSError, ImportError) as error:
        if os.environ.get("PAATTACK_TRACEBACK"):
            raise
        print("paattack: error:", *str(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("paattack: interrupted.", file=sys.stderr)
        return 130
