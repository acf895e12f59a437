"""One run's settings, and the commands that repeat it."""

import sys
from dataclasses import dataclass

from runnext_stress.quoting import shell_command
from runnext_stress.stress.settings import DEFAULT_TIMEOUT

DEFAULT_RUNS = 100


@dataclass(frozen=True)
class Invocation:
    words: tuple[str, ...]  # as the user gave them
    seed: int
    timeout: int = DEFAULT_TIMEOUT

    def is_script(self) -> bool:
        return self.words[0].endswith(".py")

    def arguments(self) -> list[str]:
        if not self.is_script():
            return [*self.words]
        return [sys.executable, *["--"] * self.words[0].startswith("-"), *self.words]

    def command(self) -> str:
        """By itself, as for a debugger."""
        return f"RUNNEXT_SHUFFLE={self.seed} {shell_command(self.arguments())}"

    def replay(self) -> str:
        flags = ["--seed", str(self.seed), "--runs", "1"]
        if self.timeout != DEFAULT_TIMEOUT:
            flags += ["--timeout", str(self.timeout)]
        return shell_command(["runnext", "stress", *flags, "--", *self.words])
