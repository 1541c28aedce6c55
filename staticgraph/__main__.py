"""The command line: `python -m staticgraph COMMAND`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from staticgraph import print_runtime_info


def show(options: argparse.Namespace) -> None:
    from staticgraph.serializers import schedule, showing

    try:
        model = schedule.read_schedule(options.file)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    print(showing.as_dot(model) if options.dot else showing.as_text(model))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m staticgraph")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    info = commands.add_parser("info", help="print versions, the processor and the GPUs")
    info.set_defaults(command=lambda options: print_runtime_info())
    shown = commands.add_parser("show", help="print a saved schedule")
    shown.add_argument("file")
    shown.add_argument("--dot", action="store_true", help="in Graphviz's language, for `dot`")
    shown.set_defaults(command=show)
    options = parser.parse_args(arguments)
    options.command(options)


if __name__ == "__main__":
    main()
