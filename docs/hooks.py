"""What MkDocs needs beyond the pages, which are written to be read in the repository."""

import importlib
import inspect
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parents[1]
_DOCS = _ROOT / "docs"
_PACKAGES = ("parallel_state", "fp8", "layers")
_TOP_PAGES = {
    "index.md": _ROOT / "README.md",
    "CHANGELOG.md": _ROOT / "CHANGELOG.md",
    "CONTRIBUTING.md": _ROOT / "CONTRIBUTING.md",
}
_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#]+")  # the path in one
_EXAMPLE = re.compile(r"^Example:\n((?: {4}.*\n|\n(?= {4}))+)", re.MULTILINE)


class ExamplesAsCode(griffe.Extension):
    """A docstring's example has no fence, which would only clutter `help()`."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring is not None:
            fenced = r"Example:\n    ```python\n\1    ```\n"
            obj.docstring.value = _EXAMPLE.sub(fenced, f"{obj.docstring.value}\n").rstrip()


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {name: path.read_text() for name, path in _TOP_PAGES.items()}
    for package in _PACKAGES:
        pages[f"api/{package}.md"] = "\n\n".join(_reference(importlib.import_module(package)))
    for page in [*_TOP_PAGES.values(), *_DOCS.glob("*.md")]:
        for link in _LINK.findall(page.read_text()):
            target = (page.parent / link).resolve()
            if target.exists() and (name := _page_of(target)).startswith("source/"):
                pages[name] = "\n\n".join(_listing(target))
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    name = page.file.src_uri
    if name.startswith(("api/", "source/")):
        return markdown
    return _LINK.sub(partial(_link_in_site, _TOP_PAGES.get(name, _DOCS / name)), markdown)


def on_page_content(html: str, page: Page, **_: object) -> str:
    if page.file.src_uri.startswith("api/") and "doc-module" in html:
        raise PluginError(f"{page.file.src_uri} shows a private module in place of a public name.")
    return html


def _link_in_site(page: Path, link: re.Match[str]) -> str:
    return _page_of((page.parent / link[0]).resolve())


def _page_of(path: Path) -> str:
    """Where the site has that file of the repository."""
    if path.is_relative_to(_DOCS):
        return str(path.relative_to(_DOCS))
    names = {top: name for name, top in _TOP_PAGES.items()}
    return names.get(path, f"source/{os.path.relpath(path, _ROOT)}.md")


def _listing(path: Path) -> Iterator[str]:
    yield f"# {path.relative_to(_ROOT)}"
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.is_file():
            language = "python" if file.suffix == ".py" else "sh"
            yield f'```{language} title="{file.name}"\n{file.read_text()}```'


def _reference(module: ModuleType) -> Iterator[str]:
    """Its public names, and then those of its public modules."""
    yield f"# {module.__name__}"
    yield inspect.getdoc(module) or ""
    members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    for name, member in members.items():
        if not inspect.ismodule(member):
            # Where a module on its path has the same name, the short path would show that module.
            home = member.__module__ if name in member.__module__.split(".") else module.__name__
            yield f"::: {home}.{name}"
    for member in filter(inspect.ismodule, members.values()):
        yield from _reference(member)
