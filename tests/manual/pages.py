"""Run the Python blocks of one page, in order, as one program: `python pages.py PAGE`.

Unindented comments directly under a block's code are what the block prints, or raises, with `...`
for any text. A block that opens with one of the `EXEMPT` comments is only parsed.
"""

import contextlib
import doctest
import io
import re
import sys
import traceback
import warnings
from pathlib import Path

import staticgraph

EXEMPT = ("# Needs a GPU", "# Needs MPI", "# Needs a download")
_BLOCK = re.compile(r"^```(?:py|python3?)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_OUTPUT = re.compile(r"^[^#\n].*\n((?:#.*\n)+)", re.MULTILINE)


def blocks(page):
    """Yield each block, after enough blank lines that tracebacks give the page's line."""
    text = page.read_text(encoding="utf-8")
    for match in _BLOCK.finditer(text):
        yield "\n" * text.count("\n", 0, match.start(1)) + match[1]


def expected_output(source):
    return re.sub(r"(?m)^# ?", "", "".join(_OUTPUT.findall(source)))


def _without_sites(output, page):
    """Drop a message's file and line, and the quotation of that line."""
    return re.sub(rf"{re.escape(page.name)}:\d+: (.*\n)(    .*\n)?", r"\1", output)


def run(page):
    namespace = {"__name__": "__main__"}
    for source in blocks(page):
        code = compile(source, str(page), "exec")
        if source.lstrip().startswith(EXEMPT):
            continue
        expected = expected_output(source)
        failure = ""
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                exec(code, namespace)
            except Exception as error:
                if f"{type(error).__name__}: " not in expected:
                    raise
                failure = traceback.format_exc()
                print(f"{type(error).__name__}: {error}")
        output = _without_sites(printed.getvalue(), page)
        if expected and not doctest.OutputChecker().check_output(
            expected, output, doctest.ELLIPSIS
        ):
            sys.exit(f"{source.lstrip()}\ngave instead:\n{output}\n{failure}")


if __name__ == "__main__":
    warnings.simplefilter("error", staticgraph.FallbackWarning)
    run(Path(sys.argv[1]))
