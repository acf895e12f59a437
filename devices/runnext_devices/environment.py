"""What turns off a feature that an environment variable controls."""

import os


def is_switched_off(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() in ("0", "off", "false", "no")
