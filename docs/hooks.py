"""MkDocs hooks. A site holds only `docs/`, so links to other files become their paths."""

import logging
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def on_page_markdown(markdown, page, **_):
    def as_path(link):
        text, path = link.groups()
        if not (ROOT / path).exists():
            logging.getLogger("mkdocs.hooks").warning(f"{page.file.src_uri}: there is no {path}")
        return f"`{path}`" if text.strip("`") == path else f"{text} (`{path}`)"

    return re.sub(r"\[([^]]+)\]\(\.\./([^)#]+)[^)]*\)", as_path, markdown)
