"""Stands for the compiled core, which is loaded at the first use of a name. See `core.pyi`."""

from torchblame.record.observers.native.library import load_core


def __getattr__(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    globals()[name] = found = getattr(load_core(), name)
    return found
