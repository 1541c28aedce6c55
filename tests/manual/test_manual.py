"""The code in the manual and in docstrings runs, and gives what it says."""

import doctest
import importlib
import inspect
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import staticgraph
from staticgraph.support import settings
from tests.manual import pages

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = {path: path.read_text("utf-8") for path in sorted(ROOT.glob("staticgraph/**/*.py"))}
USUAL_NAMES = {"np": np, "sg": staticgraph, "F": staticgraph.functions, "L": staticgraph.links}


def run(page, folder):
    command = [sys.executable, pages.__file__, page]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("page", [p for p in PAGES if any(pages.blocks(p))], ids=lambda p: p.name)
def test_page(page, tmp_path):
    result = run(page, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("code", "complaint"),
    [("print(1)\n# 2", "gave instead"), ("1 / 0", "ZeroDivision"), ("1\n# KeyError: 1", "instead")],
)
def test_a_wrong_page_fails(code, complaint, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```python\n{code}\n```\n")
    result = run(page, tmp_path)
    assert result.returncode and complaint in result.stderr


@pytest.mark.parametrize("path", [p for p in SOURCES if ">>> " in SOURCES[p]], ids=lambda p: p.name)
def test_docstrings(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    failed, attempted = doctest.testmod(importlib.import_module(name), extraglobs=USUAL_NAMES)
    assert attempted and not failed


def test_every_switch_is_documented_once():
    texts = [*SOURCES.values(), *(p.read_text("utf-8") for p in ROOT.glob("kernels/**/*.py"))]
    switches = set(re.findall(r'"((?:STATICGRAPH|CHAINER)_\w+)"', "".join(texts)))
    tables = [(ROOT / f"docs/{p}.md").read_text("utf-8") for p in ("settings", "contributing")]
    counts = {name: sum(f"| `{name}" in table for table in tables) for name in switches}
    assert switches and counts == dict.fromkeys(switches, 1)


def test_every_setting_is_documented():
    staticgraph.global_config.show(shown := io.StringIO())
    names = [line.split()[0] for line in shown.getvalue().splitlines()]
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert "train" in names and not [name for name in names if f"`{name}`" not in page]


def test_a_misspelt_debug_word_is_refused(monkeypatch):
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary, verify")
    assert settings.debugging("verify") and not settings.debugging("source")
    monkeypatch.setenv("STATICGRAPH_DEBUG", "verfy")
    with pytest.raises(ValueError, match="'verfy'.*verify"):
        settings.debugging("verify")


@pytest.mark.parametrize("name", staticgraph.links.__all__)
def test_a_links_docstring_has_each_argument_and_an_example(name):
    link = getattr(staticgraph.links, name)
    arguments = inspect.signature(link.__init__).parameters.keys() - {"self", "args", "unknown"}
    assert ">>> " in link.__doc__
    assert [x for x in arguments if f" {x}: " not in link.__doc__] == []
