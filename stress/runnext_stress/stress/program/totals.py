"""What the runs of a user's program add up to."""

from collections.abc import Hashable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from runnext_stress.quoting import shell_command
from runnext_stress.stress.program.invocation import Invocation
from runnext_stress.stress.program.signature import Signature
from runnext_stress.stress.totals import Totals


@dataclass
class FailureGroup:
    """Like failures. The last three fields are those of the first one."""

    number: int
    count: int
    title: str
    replay: str
    file: str | None = None


class ProgramTotals(Totals):
    def __init__(self, first: Invocation) -> None:
        super().__init__()
        self.first = first
        self.passes_with_traceback = 0
        self._kinds: dict[Hashable, FailureGroup] = {}

    def count(self, signature: Signature, settings: Invocation) -> FailureGroup:
        new = FailureGroup(len(self._kinds) + 1, 0, signature.title, settings.replay())
        kind = self._kinds.setdefault(signature.key, new)
        kind.count += 1
        return kind

    def status(self) -> str:
        runs = f"{self.rounds:,} run{'s' * (self.rounds != 1)}"
        return f"{runs}, {len(self.failures):,} failed ({self._share(len(self.failures)):.1%})"

    def summary(self) -> Iterator[str]:
        for kind in self._commonest_first():
            share = f"{kind.count:,} failed ({self._share(kind.count):.1%})"
            yield f"kind {kind.number}, {share}: {kind.title}"
            yield f"  replay: {kind.replay}"
            if kind.file is not None:
                yield f"  saved: {shell_command([kind.file])}"
        if self.passes_with_traceback:
            yield (
                f"{self.passes_with_traceback:,} printed a traceback and passed; "
                "an exception in another thread does not change Python's exit status"
            )

    def _own_data(self) -> dict[str, Any]:
        first = self.first
        return {
            "settings": {"program": first.words, "seed": first.seed, "timeout": first.timeout},
            "runs": self.rounds,
            "failure_rate": self._share(len(self.failures)),
            "passes_with_traceback": self.passes_with_traceback,
            "kinds": [asdict(kind) for kind in self._commonest_first()],
        }

    def _share(self, count: int) -> float:
        return count / max(self.rounds, 1)

    def _commonest_first(self) -> list[FailureGroup]:
        return sorted(self._kinds.values(), key=lambda kind: -kind.count)
