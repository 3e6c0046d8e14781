"""Stands for the compiled core, which is loaded at the first use of a name. See `core.pyi`."""

from torchblame.record.observers.native.library import load_core

_FORMER = {
    "take_slot": "follow_device_memory",
    "leave_slot": "unfollow_device_memory",
    "lift_kineto": "set_kineto_aside",
    "return_kineto": "put_kineto_back",
}


def __getattr__(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    globals()[name] = found = getattr(load_core(), _FORMER.get(name, name))
    return found
