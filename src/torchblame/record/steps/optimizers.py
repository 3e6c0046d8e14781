"""The optimizers that have stepped, holding none of them alive."""

import itertools
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch.optim import Optimizer

_MOST_REMEMBERED = 64


class _Known(NamedTuple):
    # Without a callback: Python drops an exception that a signal's handler raises in one.
    reference: weakref.ref[Optimizer]
    role: int


class Optimizers:
    """Each has a *role* in the loop's pass. One that is made anew takes over an earlier one's."""

    def __init__(self) -> None:
        # By identity: one that defines `__eq__`, as a dataclass does, cannot be hashed.
        self._known: dict[int, _Known] = {}
        self._prune_at = _MOST_REMEMBERED
        self._new_roles = itertools.count()
        self._holders: dict[int, int] = {}  # of each role
        self._turns: dict[int, int] = {}  # when each role last stepped
        self._births: dict[int, int] = {}  # of those that have yet to step
        self._turn = 0

    def __iter__(self) -> Iterator[Optimizer]:
        alive = [known.reference() for known in list(self._known.values())]
        return (optimizer for optimizer in alive if optimizer is not None)

    def made(self, optimizer: Optimizer) -> None:
        if len(self._births) > _MOST_REMEMBERED:
            self._births.clear()
        self._births[id(optimizer)] = self._turn

    def role_of(self, optimizer: Optimizer) -> int | None:
        """Called at each of its steps. None if it must be added first."""
        address = id(optimizer)
        known = self._known.get(address)
        if not known or known.reference() is not optimizer or self._holders[known.role] != address:
            return None
        self._turns[known.role] = self._turn = self._turn + 1
        return known.role

    def add(self, optimizer: Optimizer) -> int:
        if len(self._known) > self._prune_at:
            self._prune()
        role = self._vacated_role(id(optimizer))
        role = next(self._new_roles) if role is None else role
        known, address = _Known(weakref.ref(optimizer), role), id(optimizer)
        self._holders[role], self._known[address] = address, known
        self._turns[role] = self._turn = self._turn + 1
        return role

    def _vacated_role(self, address: int) -> int | None:
        """Of two that are made together, the first to step takes the earlier of the last two."""
        born = self._births.pop(address, None)
        if born is None:
            return None
        siblings = sum(turn == born for turn in self._births.values())
        idle = sorted((turn, role) for role, turn in self._turns.items() if turn <= born)
        return idle[-siblings - 1 :][0][1] if idle else None

    def _prune(self) -> None:
        known = {key: entry for key, entry in self._known.items() if entry.reference() is not None}
        self._known, self._prune_at = known, 2 * len(known) + _MOST_REMEMBERED
