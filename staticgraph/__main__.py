"""The command line: `python -m staticgraph COMMAND`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from staticgraph import print_runtime_info


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m staticgraph")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    info = commands.add_parser("info", help="print versions, the processor and the GPUs")
    info.set_defaults(command=lambda options: print_runtime_info())
    options = parser.parse_args(arguments)
    options.command(options)


if __name__ == "__main__":
    main()
