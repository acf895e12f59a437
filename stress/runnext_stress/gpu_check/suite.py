"""The tests marked `gpu`: which modules have them, and what came of them."""

from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from runnext_stress.bench.model import is_installed

# Under tests/. The other modules import packages that a machine with a GPU may lack.
PATHS = ("autodiff/test_rules.py", "conformance", "devices", "nn", "tensor/test_placement.py")
_OUTCOMES = {"failure": "failed", "error": "errors", "skipped": "skipped"}
_DETAIL_LINES = 40


def arguments(folder: Path) -> list[str]:
    """For a pytest that loads no plugin by itself, as another plugin's warning would be fatal."""
    plugins = ["-p", "timeout", *(["-p", "xdist"] if is_installed("xdist") else [])]
    return ["-q", "-m", "gpu", *plugins, *(str(folder / path) for path in PATHS)]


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
