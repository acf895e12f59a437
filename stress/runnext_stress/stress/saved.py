"""A failed round as data, and in a file that `--replay` reads."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runnext_stress.inventory import environment
from runnext_stress.stress import tokens
from runnext_stress.stress.rounds import Result
from runnext_stress.stress.settings import VERSION, Round

FORMAT_VERSION = 1


def describe(settings: Round, result: Result) -> dict[str, Any]:
    return {
        "token": tokens.encode(settings),
        # Flags always mean a round of the latest version.
        "command": settings.command() if settings.version == VERSION else tokens.command(settings),
        "replay": tokens.command(settings),
        "verdict": result.verdict,
        "problems": result.problems,
        "details": result.details.splitlines(),
    }


def save(seed: int, failure: dict[str, Any], folder: Path) -> Path:
    """Under a new name each time, since a replay's failure may differ from the first."""
    folder.mkdir(parents=True, exist_ok=True)
    content = {"version": FORMAT_VERSION, **environment(), **failure}
    with tempfile.NamedTemporaryFile(
        "w", dir=folder, prefix=f"seed-{seed}-", suffix=".json", delete=False
    ) as file:
        print(json.dumps(content, indent=2), file=file)
    return folder / Path(file.name).name


def try_to_save(
    seed: int, failure: dict[str, Any], folder: Path, say: Callable[[str], None]
) -> str | None:
    try:
        return str(save(seed, failure, folder))
    except OSError as error:
        say(f"cannot save the next failure: {error}")
        return None


def round_to_replay(token_or_path: str) -> Round:
    """Raises `ValueError` with a message for the user."""
    name = token_or_path.strip()
    try:
        content = Path(name).expanduser().read_bytes()
    except (OSError, RuntimeError) as error:  # the second for an unknown user after `~`
        if tokens.resembles_one(name):
            return tokens.decode(name)
        reason = getattr(error, "strerror", error)
        raise ValueError(
            f"{name!r} is neither a stress token, which starts with 's{VERSION}-', "
            f"nor a file that can be read: {reason}"
        ) from None
    try:
        failure = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name!r} is not a saved failure, which is JSON: {error}") from None
    version = failure.get("version") if isinstance(failure, dict) else None
    if version not in (None, FORMAT_VERSION):
        raise ValueError(
            f"{name!r} has format version {version!r}, and this runnext reads {FORMAT_VERSION}"
        )
    if version is not None and "program" in failure:
        # Opening a file from someone else must not run a command of their choice.
        raise ValueError(
            f"{name!r} is a failure of a program, which --replay does not start; "
            "run the command under 'replay' in that file"
        )
    if version is None or not isinstance(failure.get("token"), str):
        raise ValueError(f"{name!r} is not a saved failure, which has a 'version' and a 'token'")
    return tokens.decode(failure["token"])
