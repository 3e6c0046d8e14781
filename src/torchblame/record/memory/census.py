"""Says which storages are parameters, gradients, optimizer state and buffers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch.optim import Optimizer

from torchblame.record.program.objects import (
    attributes,
    blocks_of,
    gradient_of,
    gradients_of,
    is_a,
    parameters_of,
    storages_of,
)
from torchblame.record.program.reach import members, reachable
from torchblame.record.protocols import Observer
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, Role

# Optimizers that run inside backward step once for each parameter.
_MOST_FULL_IN_A_STEP = 4


@dataclass(slots=True)
class _Listed:
    """Values, and the module of each. Columns, since a step has hundreds."""

    values: list[Any] = field(default_factory=list)
    modules: list[int] = field(default_factory=list)

    def add(self, values: list[Any], module: int) -> None:
        self.values += values
        self.modules += [module] * len(values)


class Census:
    def __init__(self, observer: Observer, rows: Rows, optimizers: Iterable[Optimizer]) -> None:
        self.taken_in_step = 0
        self._optimizers = optimizers
        self._observer = observer
        self._rows = rows["storages"]
        self._devices: dict[torch.device, int] = {}

    def take_in_step(
        self,
        now_ns: int,
        stepped: Optimizer | None,
        weights: Iterable[torch.Tensor] = (),
        gradients: Sequence[torch.Tensor] = (),
    ) -> None:
        """`weights` and `gradients` are a backward pass's, for a program with no optimizer."""
        self.taken_in_step += 1
        full = self.taken_in_step <= _MOST_FULL_IN_A_STEP
        optimizers = list(self._optimizers) if full or stepped is None else [stepped]
        self._take(now_ns, optimizers, full, weights if full else (), gradients)

    def take(self, now_ns: int) -> None:
        self._take(now_ns, list(self._optimizers), with_modules=True)

    def _take(
        self,
        now_ns: int,
        optimizers: list[Optimizer],
        with_modules: bool,
        weights: Iterable[torch.Tensor] = (),
        gradients: Sequence[torch.Tensor] = (),
    ) -> None:
        parameters, buffers = _Listed(), _Listed()
        for module, number in self._observer.modules() if with_modules else ():
            own = attributes(module)
            for found, kind in ((parameters, "_parameters"), (buffers, "_buffers")):
                held = own.get(kind)
                if type(held) is not dict:
                    held = dict(members(module, kind))
                if held:
                    found.add(
                        [member for member in list(held.values()) if member is not None], number
                    )
        parameters.add([*weights, *chain.from_iterable(map(parameters_of, optimizers))], NONE)
        # A shared one counts for the first module that has it.
        identities = list(map(id, parameters.values))
        owners = dict(zip(reversed(identities), reversed(parameters.modules), strict=True))
        distinct = dict(zip(identities, parameters.values, strict=True))
        parameters = _Listed(list(distinct.values()), list(map(owners.__getitem__, distinct)))

        states = _Listed()
        for optimizer in optimizers:
            kept = attributes(optimizer).get("state")
            for parameter, state in list(dict.items(kept)) if is_a(kept, dict) else ():
                values = list(dict.values(state)) if is_a(state, dict) else [state]
                states.add(values, owners.get(id(parameter), NONE))
        self._write(
            now_ns,
            (Role.PARAMETER, parameters),
            (Role.GRADIENT, _Listed(gradients_of(parameters.values), parameters.modules)),
            (Role.BUFFER, buffers),
            (Role.GRADIENT, _Listed(list(gradients), [NONE] * len(gradients))),
            (Role.OPTIMIZER_STATE, states),
        )

    def _write(self, now_ns: int, *groups: tuple[Role, _Listed]) -> None:
        """Of several roles for one block, the first counts."""
        values: list[object] = []
        roles: list[Role] = []
        modules: list[int] = []
        for role, listed in groups:
            values += listed.values
            roles += [role] * len(listed.values)
            modules += listed.modules
        blocks, ids = blocks_of(values), self._devices
        for device in set(map(itemgetter(1), blocks)) - ids.keys():
            ids[device] = self._observer.name(str(device))
        rows = {
            address: (now_ns, ids[device], address, size, roles[place], modules[place])
            for place, device, address, size in reversed(blocks)
        }
        self._rows.extend(reversed(rows.values()))

    def adopt_older_tensors(self) -> None:
        for tensor in reachable(torch.Tensor):
            for storage in storages_of([tensor, gradient_of(tensor)]):
                self._observer.adopt(storage)
