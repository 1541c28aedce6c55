"""The examples of docs/static-graph.md print what their comments say."""

import re
import runpy
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "static-graph.md"


@pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer keeps Python running")
def test_examples(tmp_path, capsys):
    source = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    (script := tmp_path / "manual.py").write_text(source)
    runpy.run_path(str(script))
    expected = re.findall(r"^# (.*)", source, re.MULTILINE)
    assert expected and capsys.readouterr().out.splitlines() == expected
