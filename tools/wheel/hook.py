"""Hatch's build hook: puts the libraries in the folder TORCHBLAME_PREBUILT into the wheel.

Without that variable the wheel is pure Python, so an install from source compiles nothing.
"""

import os
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PLACE = "torchblame/record/observers/native/libraries"


class PrebuiltLibraries(BuildHookInterface):
    def initialize(self, version, build_data):
        folder = os.environ.get("TORCHBLAME_PREBUILT")
        if not folder or version == "editable":
            return
        if not (libraries := sorted(Path(folder).absolute().glob("*.so"))):
            raise RuntimeError(f"{folder} holds no libraries. Run tools/wheel/prebuild.py first.")
        build_data["force_include"] |= {str(path): f"{PLACE}/{path.name}" for path in libraries}
        build_data |= {"pure_python": False, "infer_tag": True}
