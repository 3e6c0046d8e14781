"""git blame for PyTorch training time and memory.

The names load on first use: `import torchblame` brings in neither torch nor Polars.
"""

import importlib
from typing import TYPE_CHECKING

from torchblame._version import __version__

if TYPE_CHECKING:
    from torchblame.api import profile
    from torchblame.errors import TorchblameError
    from torchblame.reading.comparing import diff
    from torchblame.reading.loading import load
    from torchblame.record.regions import region
    from torchblame.record.steps.schedule import Schedule as schedule

__all__ = ["TorchblameError", "__version__", "diff", "load", "profile", "region", "schedule"]

_HOMES = {
    "TorchblameError": ("errors", "TorchblameError"),
    "diff": ("reading.comparing", "diff"),
    "load_ipython_extension": ("notebook", "load_ipython_extension"),
    "load": ("reading.loading", "load"),
    "profile": ("api", "profile"),
    "region": ("record.regions", "region"),
    "schedule": ("record.steps.schedule", "Schedule"),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'torchblame' has no attribute {name!r}")
        module, attribute = _HOMES[name]
        globals()[name] = getattr(importlib.import_module(f"torchblame.{module}"), attribute)
        return globals()[name]
