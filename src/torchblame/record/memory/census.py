"""Says which storages are parameters, gradients, optimizer state and buffers."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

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
        parameters: list[tuple[torch.Tensor, int]] = []
        buffers: list[tuple[torch.Tensor, int]] = []
        for module, number in self._observer.modules() if with_modules else ():
            own = attributes(module)
            for found, kind in ((parameters, "_parameters"), (buffers, "_buffers")):
                held = own.get(kind)
                pairs = list(held.items()) if type(held) is dict else members(module, kind)
                for _, member in pairs:
                    if member is not None:
                        found.append((member, number))
        loose = [*weights, *chain.from_iterable(map(parameters_of, optimizers))]
        parameters += [(parameter, NONE) for parameter in loose]
        # A shared one counts for the first module that has it.
        owners = {id(parameter): number for parameter, number in reversed(parameters)}
        distinct = list({id(parameter): parameter for parameter, _ in parameters}.values())
        modules = list(map(owners.__getitem__, map(id, distinct)))

        # Of several roles for one block, the first counts.
        labelled: list[tuple[object, Role, int]] = [
            *zip(distinct, repeat(Role.PARAMETER), modules),
            *zip(gradients_of(distinct), repeat(Role.GRADIENT), modules),
            *((buffer, Role.BUFFER, number) for buffer, number in buffers),
            *zip(gradients, repeat(Role.GRADIENT), repeat(NONE)),
        ]
        for optimizer in optimizers:
            states = attributes(optimizer).get("state")
            for parameter, state in list(dict.items(states)) if is_a(states, dict) else ():
                values = list(dict.values(state)) if is_a(state, dict) else [state]
                owner = owners.get(id(parameter), NONE)
                labelled += zip(values, repeat(Role.OPTIMIZER_STATE), repeat(owner))

        blocks = blocks_of([value for value, _, _ in labelled])
        for device in {device for _, device, _, _ in blocks} - self._devices.keys():
            self._devices[device] = self._observer.name(str(device))
        rows = {
            address: (now_ns, self._devices[device], address, size, *labelled[place][1:])
            for place, device, address, size in reversed(blocks)
        }
        self._rows.extend(reversed(rows.values()))

    def adopt_older_tensors(self) -> None:
        for tensor in reachable(torch.Tensor):
            for storage in storages_of([tensor, gradient_of(tensor)]):
                self._observer.adopt(storage)
