"""The tests marked `gpu`: which modules have them, and what came of them."""

import re
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from runnext_stress.bench.model import is_installed

_MARKED = re.compile(r"mark\.gpu\b|\bALL_KINDS\b")
_OUTCOMES = {"failure": "failed", "error": "errors", "skipped": "skipped"}
_DETAIL_LINES = 40


def modules(folder: Path) -> list[Path]:
    """Told by their text or their conftest's, since the others import packages of all kinds."""

    def is_marked(path: Path) -> bool:
        return path.exists() and bool(_MARKED.search(path.read_text("utf-8")))

    found = sorted(folder.rglob("test_*.py"))
    return [x for x in found if is_marked(x) or is_marked(x.with_name("conftest.py"))]


def arguments(folder: Path) -> list[str]:
    """For a pytest that loads no plugin by itself, as another plugin's warning would be fatal."""
    plugins = ["-p", "timeout", *(["-p", "xdist"] if is_installed("xdist") else [])]
    return ["-q", "-m", "gpu", *plugins, *map(str, modules(folder))]


def outcome(junit_xml: Path) -> dict[str, Any]:
    counts = dict.fromkeys(["passed", *_OUTCOMES.values()], 0)
    failures, skips = [], Counter[str]()
    for case in ElementTree.parse(junit_xml).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}".removeprefix("::")
        entries = [entry for entry in case if entry.tag in _OUTCOMES]
        counts["passed"] += not entries
        for entry in entries:
            counts[_OUTCOMES[entry.tag]] += 1
            message, lines = entry.get("message", ""), (entry.text or "").splitlines()
            if entry.tag == "skipped":
                skips[message if case.get("classname") else f"{message}: {name}"] += 1
            else:
                details = lines[-_DETAIL_LINES:]
                failures.append({"name": name, "message": message, "details": details})
    return {**counts, "failures": failures, "skips": skips}
