"""MkDocs hooks, which fit pages that are read in the repository to a site."""

import importlib
import inspect
import logging
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text("utf-8")
DIRECTIVE = re.compile(r"(?m)^::: (\S+)$")
LISTED = DIRECTIVE.findall((ROOT / "docs" / "api.md").read_text("utf-8"))
warn = logging.getLogger("mkdocs.hooks").warning


def on_config(config):
    """The README's table is the only list of pages."""
    pages = re.findall(r"\]\(docs/([\w-]+\.md)\)", README.split("## Manual")[1])
    config.nav = ["index.md", *pages]


def on_pre_build(**_):
    """A watched module inherits its class's `__module__`, which inspection takes for its path."""
    watched = importlib.import_module("staticgraph.support.patches").WatchedModule
    watched.__module__ = property(lambda module: module.__name__)


def on_files(files, config):
    """The README is the site's first page."""
    text = re.sub(r"\]\((?!\w+:)", "](../", README).replace("](../docs/", "](")
    files.append(File.generated(config, "index.md", content=text))


def _as_path(link):
    """A site holds only `docs/`, so a link to another file becomes its path."""
    text, path = link.groups()
    if not (ROOT / path).exists():
        warn(f"a page links to {path}, which does not exist")
    return f"`{path}`" if text.strip("`") == path else f"{text} (`{path}`)"


def _public(title, module=None):
    """Yield the public path, real path and members of a module, and of its public modules."""
    module = module or importlib.import_module(title)
    members = {name: getattr(module, name) for name in sorted(module.__all__)}
    vars(module).update(members)  # Inspection does not see names that load on first use.
    shown = {name: each for name, each in members.items() if not inspect.ismodule(each)}
    yield title, module.__name__, shown
    for name, member in members.items():
        if inspect.ismodule(member) and not {member.__name__, f"{title}.{name}"} & {*LISTED}:
            yield from _public(f"{title}.{name}", member)


def _section(title, path, members):
    """When it inspects a module, mkdocstrings ignores `__all__`, and other packages' classes."""
    lines = [f"::: {path}\n    options:\n      heading: {title}\n      members: {list(members)}\n"]
    for name, member in members.items():
        if inspect.isclass(member) and not member.__module__.startswith("staticgraph"):
            origin = f"{member.__module__}.{member.__name__}"
            lines.append(f'- <code id="{path}.{name}">{name}</code> is `{origin}`.')
    return "\n".join(lines)


def on_page_markdown(markdown, **_):
    markdown = re.sub(r"\[([^]]+)\]\(\.\./([^)#]+)[^)]*\)", _as_path, markdown)
    return DIRECTIVE.sub(lambda top: "\n\n".join(_section(*m) for m in _public(top[1])), markdown)


def on_page_content(html, page, **_):
    if page.file.src_uri == "api.md":
        shown = set(re.findall(r' id="([\w.]+)"', html))
        public = {f"{path}.{n}" for top in LISTED for _, path, names in _public(top) for n in names}
        if missing := sorted(public - shown):
            warn(f"the API reference lacks {', '.join(missing)}")
    return re.sub(r"&lt;[\w.]+ object at 0x\w+&gt;", "...", html)
