"""The `paattack` command. Exit status: 0 done, 1 some images failed, 2 stopped by an error, 3 under --fail-under."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..files import printable
from ..version import __version__
from . import attack, demo, evaluate, prototypes, report

# Each has add_arguments and run, and may have check. Only run may import torch, which takes seconds.
COMMANDS = (demo, prototypes, attack, evaluate, report)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="paattack", description="PA-Attack on the vision encoders of vision-language models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(command=command)
    arguments = parser.parse_args(argv)
    try:
        if hasattr(arguments.command, "check"):
            arguments.command.check(arguments)
        from ..runs import shards

        with shards.process_group():
            return arguments.command.run(arguments)
    except (ValueError, TypeError, RuntimeError, OSError, ImportError) as error:
        if os.environ.get("PAATTACK_TRACEBACK"):
            raise
        sentences = re.sub(r"(?<=[.:])\s+", " ", str(error).strip())  # libraries write several lines
        print("paattack: error:", printable(sentences), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("paattack: interrupted.", file=sys.stderr)
        return 130
