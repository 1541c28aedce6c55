"""MkDocs hooks, which fit pages that are read in the repository to a site."""

import importlib
import logging
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def _as_path(link):
    """A site holds only `docs/`, so a link to another file becomes its path."""
    text, path = link.groups()
    if not (ROOT / path).exists():
        logging.getLogger("mkdocs.hooks").warning(f"a page links to {path}, which does not exist")
    return f"`{path}`" if text.strip("`") == path else f"{text} (`{path}`)"


def _with_members(directive):
    """When it inspects a module, mkdocstrings ignores `__all__`."""
    module = importlib.import_module(directive[1])
    members = sorted(name for name in module.__all__ if callable(getattr(module, name)))
    return f"{directive[0]}\n    options:\n      members: {members}"


def on_page_markdown(markdown, **_):
    markdown = re.sub(r"\[([^]]+)\]\(\.\./([^)#]+)[^)]*\)", _as_path, markdown)
    return re.sub(r"(?m)^::: (\S+)$", _with_members, markdown)


def on_page_content(html, **_):
    return re.sub(r"&lt;[\w.]+ object at 0x\w+&gt;", "...", html)
