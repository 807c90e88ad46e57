"""A MkDocs hook, which gives the site a page for each file outside docs/ that the manual links to.

The links stay relative to the checkout, so that they work there too.
"""

import pathlib
import re
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = pathlib.Path(__file__).parents[1]
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")


def _page_of(path: str) -> str:
    return path if path.endswith(".md") else f"source/{path}.md"


def on_files(files: Files, config: Any) -> Files:
    pages = [file.content_string for file in files.documentation_pages()]
    linked = {path for page in pages for path in OUTSIDE.findall(page)}
    for path in sorted(linked | {"CHANGELOG.md", "CONTRIBUTING.md"}):
        text = (ROOT / path).read_text()
        if path.endswith(".md"):
            text = text.replace("](docs/", "](")
        else:
            text = f"# {path}\n\n````{path.rpartition('.')[2]}\n{text}````\n"
        files.append(File.generated(config, _page_of(path), content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return OUTSIDE.sub(lambda link: "](" + _page_of(link[1]), markdown)
