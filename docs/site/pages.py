"""MkDocs hooks that lay the site out like the repository, so that a link works in both.

A link to a source file or a folder leads to a page that shows it. The navigation follows the
headings and links of docs/index.md, and MkDocs warns of any page that is missing there.
"""

import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from reference import reference_pages

ROOT = Path(__file__).resolve().parents[2]
CONTENTS, REFERENCE = "docs/index.md", "docs/reference.md"
PICTURES = (".png", ".svg")
LINK = re.compile(r"\]\(([^)#:\s]+)[)#]")


class SourcePage(File):
    """A page for a file or folder that is no Markdown, under that path."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    # The theme's files and our style sheet stay where MkDocs has put them.
    site = Files([x for x in files if x.src_dir != config.docs_dir or x.is_css()])
    manual = sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))
    texts, reference = {}, {}
    for title, text in reference_pages().items():
        reference[title] = f"docs/reference/{title.lower().replace(' ', '-')}.md"
        texts[reference[title]] = text
    config.nav = navigation(reference)
    index = "".join(f"\n- [{title}](../{path})" for title, path in reference.items())
    texts[REFERENCE] = (ROOT / REFERENCE).read_text("utf-8") + index

    paths = list(dict.fromkeys(["README.md", *manual, *texts]))
    for path in paths:  # which grows by what the pages link to
        kind = File if path.endswith((".md", *PICTURES)) else SourcePage
        file = kind(path, str(ROOT), config.site_dir, config.use_directory_urls)
        if kind is SourcePage:
            file.name = posixpath.basename(path)  # with its suffix, so that job.c and job.h differ
        if path not in manual:
            file.inclusion = InclusionLevel.NOT_IN_NAV
        site.append(file)
        if path in texts or kind is SourcePage:
            file.content_string = texts.get(path) or source_text(ROOT / path)
        if path.endswith(".md") or (ROOT / path).is_dir():
            paths += [x for x in linked_paths(path, file.content_string) if x not in paths]
    return site


def navigation(reference: dict[str, str]) -> list[dict[str, object]]:
    entries: list[dict[str, object]] = [{"Overview": "README.md"}, {"Contents": CONTENTS}]
    for section in (ROOT / CONTENTS).read_text("utf-8").split("\n## ")[1:]:
        pages: list[dict[str, str]] = []
        for title, link in re.findall(r"^\| \[(.+?)\]\((.+?)\)", section, re.MULTILINE):
            pages.append({title.replace("`", ""): (path := posixpath.normpath(f"docs/{link}"))})
            if path == REFERENCE:
                pages += [{name: page} for name, page in reference.items()]
        entries.append({section.partition("\n")[0]: pages})
    return entries


def linked_paths(page: str, text: str) -> list[str]:
    """Those that exist in the repository. MkDocs warns of the others."""
    links = (posixpath.join(posixpath.dirname(page), unquote(x)) for x in LINK.findall(text))
    paths = dict.fromkeys(map(posixpath.normpath, links))
    return [x for x in paths if not x.startswith(("..", "/")) and (ROOT / x).exists()]


def source_text(path: Path) -> str:
    heading = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        names = [x.name for x in sorted(path.iterdir()) if x.suffix != ".so"]
        shown = [name for name in names if name != "__pycache__" and not name.startswith(".")]
        return heading + "".join(f"- [`{name}`]({path.name}/{name})\n" for name in shown)
    return f"{heading}``````{path.suffix[1:]}\n{path.read_text('utf-8')}``````\n"
