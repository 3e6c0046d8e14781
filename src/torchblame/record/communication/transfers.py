"""Counts sends and receives, which the flight recorder leaves out on some backends."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from torchblame.record.communication.groups import members_by_group
from torchblame.record.hooking.compat import never_compile, outside_compiler
from torchblame.record.hooking.patches import hide_frame
from torchblame.record.hooking.wrapping import Function, Guard
from torchblame.record.program.objects import is_a, tensor_property
from torchblame.record.steps.hooks.sites import caller_outside_torch
from torchblame.store.group_state import Call, Transfers
from torchblame.store.heartbeat import Frame

_METHODS = ("send", "recv", "recv_anysource")
_KEPT = 32  # for each peer; a host runs ahead of its device, so the stuck one may not be the last


class Channel(NamedTuple):
    group: str
    name: str  # "send" or "recv"
    peer: int | None


class TransferWatch:
    def __init__(self, guard: Guard, tell: Callable[[Channel, Call], None], stacks: bool) -> None:
        self._tell = tell
        self._with_stacks = stacks
        self._recent: dict[Channel, deque[Call]] = {}
        self._note = outside_compiler(guard(self._count))
        # Not with `Patches`: what the class gives for a pybind11 method would not bind if put back.
        owner = torch.distributed.ProcessGroup
        self._originals = {name: vars(owner)[name] for name in _METHODS if name in vars(owner)}
        self._wrappers = {name: self._wrap(name, getattr(owner, name)) for name in self._originals}
        for name, wrapper in self._wrappers.items():
            setattr(owner, name, wrapper)

    def remove(self) -> None:
        """If something has since wrapped ours, ours stays under it and only passes calls on."""
        owner = torch.distributed.ProcessGroup
        for name, wrapper in self._wrappers.items():
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, self._originals[name])

    def of(self, group: str, name: str) -> list[Transfers]:
        return [
            Transfers(channel.peer, list(recent))
            for channel, recent in list(self._recent.items())
            if recent and channel[:2] == (group, name)
        ]

    def _wrap(self, method: str, original: Function) -> Function:
        note = self._note

        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling():
                note(method, self, [*args, *kwargs.values()], kwargs)
            try:
                return original(self, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        # In a subclass, pybind11 knows a call to the base by this name and `self`.
        wrapper.__code__ = wrapper.__code__.replace(co_name=method)
        wrapper.__name__, wrapper.__doc__ = method, original.__doc__
        return never_compile(wrapper)

    def _count(self, method: str, group: Any, given: list[Any], named: dict[str, Any]) -> None:
        if type(group) is not torch.distributed.ProcessGroup or len(given) < 2:
            return
        tensors, peer = named.get("tensors", given[0]), None
        if method != "recv_anysource":
            place = named.get("dstRank", named.get("srcRank", given[1]))
            members = members_by_group().get(group, {})
            peer = next((rank for rank, inside in members.items() if inside == place), None)
            if peer is None:
                return
        channel = Channel(group.group_name, method[:4], peer)
        recent = self._recent.setdefault(channel, deque(maxlen=_KEPT))
        call = Call(name=channel.name, sequence=recent[-1].sequence + 1 if recent else 1)
        if type(tensors) is list and all(is_a(item, torch.Tensor) for item in tensors):
            call.bytes = sum(map(_bytes, tensors))
        if self._with_stacks:
            frame = caller_outside_torch(sys._getframe())
            code = frame.f_code
            call.stack = [Frame(code.co_filename, frame.f_lineno or 0, code.co_qualname, 0)]
            del frame
        recent.append(call)
        self._tell(channel, call)


def _bytes(tensor: torch.Tensor) -> int:
    shape, dtype = tensor_property(tensor, "shape"), tensor_property(tensor, "dtype")
    return int(shape.numel() * dtype.itemsize)
