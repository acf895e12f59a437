"""Adds the compiled form to a wheel or an editable install, where it can be built."""

import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileHotPath(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path[:0] = [str(Path(self.root, x).parent) for x in self.build_config.packages]
        from runnext_compiled.sources import wanted

        if (is_demanded := wanted()) is False:
            return
        try:
            from runnext_compiled.build import build

            binary = build()
        except Exception as error:
            if is_demanded:
                raise
            self.app.display_warning(f"runnext will run as plain Python: {error}")
            return
        if version != "editable":
            build_data["force_include"][str(binary)] = f"runnext_compiled/{binary.name}"
            build_data.update(pure_python=False, infer_tag=True)
