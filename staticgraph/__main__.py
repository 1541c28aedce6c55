"""The command line: `python -m staticgraph COMMAND`."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from collections.abc import Sequence

from staticgraph import compat, print_runtime_info


def show(options: argparse.Namespace) -> None:
    from staticgraph.export.saved import schedule, showing

    try:
        model = schedule.read_schedule(options.file)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    print(showing.as_dot(model) if options.dot else showing.as_text(model))


def run(options: argparse.Namespace) -> None:
    if not os.path.isfile(options.script):
        raise SystemExit(f"there is no script at {options.script}")
    compat.install(options.static)
    sys.argv = [options.script, *options.arguments]
    if not sys.flags.safe_path:  # As `python script.py` does, where `-m` put the current folder.
        sys.path[0] = os.path.dirname(os.path.realpath(options.script))
    try:
        runpy.run_path(options.script, run_name="__main__")
    finally:
        if options.static:
            from staticgraph.training import own_steps

            own_steps.report(is_last=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m staticgraph")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    info = commands.add_parser("info", help="print versions, the processor and the GPUs")
    info.set_defaults(command=lambda options: print_runtime_info())
    shown = commands.add_parser("show", help="print a saved schedule")
    shown.add_argument("file")
    shown.add_argument("--dot", action="store_true", help="in Graphviz's language, for `dot`")
    shown.set_defaults(command=show)
    ran = commands.add_parser("run", help="run a script that imports Chainer")
    ran.add_argument("--static", action="store_true", help="compile every updater's step")
    ran.add_argument("script")
    ran.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own arguments")
    ran.set_defaults(command=run)
    options = parser.parse_args(arguments)
    options.command(options)


if __name__ == "__main__":
    main()
