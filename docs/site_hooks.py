"""MkDocs hooks. The manual's links are written for the repository, and these adapt them to the site."""

import importlib
import inspect
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]
_TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
_PUBLIC_MODULES = ("ciffnet.api", "ciffnet.models", "ciffnet.layers", "ciffnet.baselines")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages at the repository's top level, and the API reference."""
    for source, page in _TOP_PAGES.items():
        files.append(File.generated(config, page, content=(_ROOT / source).read_text(encoding="utf-8")))
    files.append(File.generated(config, "api.md", content=_api_reference()))
    return files


def _api_reference() -> str:
    parts = ["# Python API"]
    for name in _PUBLIC_MODULES:
        module = importlib.import_module(name)
        parts.append(f"## {name}")
        for member in (inspect.unwrap(getattr(module, public)) for public in module.__all__):
            parts.append(f"::: {member.__module__}.{member.__name__}")
    return "\n\n".join(parts)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Point links at the site's pages. The site has no source files, so a link to one becomes its path."""
    folder = _ROOT if page.file.src_uri in _TOP_PAGES.values() else _ROOT / "docs"

    def adapted(link: re.Match[str]) -> str:
        text, anchor = link["text"], link["anchor"] or ""
        target = (folder / link["path"]).resolve().relative_to(_ROOT).as_posix()
        if target in _TOP_PAGES or target.startswith("docs/"):
            return f"[{text}]({_TOP_PAGES.get(target, target.removeprefix('docs/'))}{anchor})"
        return f"`{target}`" if text.strip("`/") in target else f"{text} (`{target}`)"

    return re.sub(r"\[(?P<text>[^\]]+)\]\((?P<path>[\w./-]+)(?P<anchor>#[\w-]+)?\)", adapted, markdown)
