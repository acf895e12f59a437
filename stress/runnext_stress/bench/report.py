"""The results of one run, as the JSON report has them, and what follows from them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from runnext_stress.bench.catalogue import BENCHMARKS
from runnext_stress.bench.measuring import Result
from runnext_stress.bench.model import is_peer

FORMAT_VERSION = 1


@dataclass
class Report:
    machine: dict[str, Any]  # from `machine.describe`
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    results: dict[str, Result] = field(default_factory=dict)  # by name
    failures: dict[str, str] = field(default_factory=dict)  # the error, by name

    @staticmethod
    def load(path: Path) -> "Report":
        """Raises `ValueError` if the file is missing or is no such report."""
        try:
            fields = json.loads(path.read_text("utf-8"))
            if fields.pop("version") != FORMAT_VERSION:
                raise ValueError("it has another version of the format")
            del fields["geometric_means"]
            results = {result["name"]: result for result in fields.pop("results")}
            return Report(fields, fields.pop("started"), results, fields.pop("failures"))
        except KeyError as error:
            raise ValueError(f"cannot use the report {str(path)!r}: it lacks {error}") from None
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot use the report {str(path)!r}: {error}") from None

    def as_json(self) -> str:
        results = list(self.results.values())
        fields = {
            "version": FORMAT_VERSION,
            "started": self.started,
            **self.machine,
            "results": results,
            "failures": self.failures,
            "geometric_means": geometric_means(results),
        }
        return json.dumps(fields, indent=2)

    def save(self, path: Path) -> None:
        """A run that is killed meanwhile leaves the file as it was."""
        unfinished = path.with_name(f"{path.name}.part")
        unfinished.write_text(self.as_json() + "\n", "utf-8")
        unfinished.replace(path)


def members(group: str) -> list[str]:
    return [name for name, benchmark in BENCHMARKS.items() if benchmark.group == group]


def geometric_means(results: list[Result]) -> list[dict[str, Any]]:
    """For each group of which at least two benchmarks ran. A peer's is over those that it ran."""
    means = []
    for group in dict.fromkeys(x.group for x in BENCHMARKS.values() if x.group):
        names = members(group)
        ran = {result["name"]: result["seconds"] for result in results if result["name"] in names}
        if len(ran) < 2:
            continue
        peers = dict.fromkeys(who for s in ran.values() for who in s if who != "runnext")
        each = {who: [s[who]["ratio"] for s in ran.values() if who in s] for who in peers}
        ratios = {who: geometric_mean(values) for who, values in each.items()}
        counts = {who: len(values) for who, values in each.items()}
        means.append({"group": group, "names": list(ran), "ratios": ratios, "counts": counts})
    return means


def has_a_peer(result: Result) -> bool:
    return "ratios" in result or any(map(is_peer, result.get("seconds", ())))


def losses(result: Result) -> Iterator[tuple[str, dict[str, float]]]:
    """Each part of a result in which a peer wins ("" is the whole), with the winners' ratios."""
    parts = result.get("ratios", {})
    if "seconds" in result:
        medians = {who: timing["median"] for who, timing in result["seconds"].items()}
        parts = {
            ours.removeprefix("runnext").removeprefix(", "): {
                who: median / medians[ours] for who, median in medians.items() if is_peer(who)
            }
            for ours in result["entrants"]
        }
    for part, ratios in parts.items():
        if winners := {who: ratio for who, ratio in ratios.items() if ratio < 1}:
            yield part, winners
