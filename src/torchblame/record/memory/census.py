"""Says which storages are parameters, gradients, optimizer state and buffers."""

from collections.abc import Iterable, Sequence

import torch
from torch.optim import Optimizer

from torchblame.record.program.objects import (
    attributes,
    gradient_of,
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
        seen: set[int] = set()

        def label(value: object, role: Role, module: int) -> None:
            for storage in storages_of(value):
                address = storage.data_ptr()
                if address not in seen:
                    seen.add(address)
                    device = self._device(storage.device)
                    self._rows.append((now_ns, device, address, storage.nbytes(), role, module))

        owners: dict[int, int] = {}

        def label_parameter(parameter: torch.Tensor, module: int) -> None:
            if id(parameter) not in owners:
                owners[id(parameter)] = module
                label(parameter, Role.PARAMETER, module)
                label(gradient_of(parameter), Role.GRADIENT, module)

        for module, number in self._observer.modules() if with_modules else ():
            for _, parameter in members(module, "_parameters"):
                label_parameter(parameter, number)
            for _, buffer in members(module, "_buffers"):
                label(buffer, Role.BUFFER, number)
        for weight in list(weights):
            label_parameter(weight, NONE)
        label(list(gradients), Role.GRADIENT, NONE)
        for optimizer in optimizers:
            for parameter in parameters_of(optimizer):
                label_parameter(parameter, NONE)
            states = attributes(optimizer).get("state")
            for parameter, state in list(dict.items(states)) if is_a(states, dict) else ():
                values = list(dict.values(state)) if is_a(state, dict) else state
                label(values, Role.OPTIMIZER_STATE, owners.get(id(parameter), NONE))

    def adopt_older_tensors(self) -> None:
        for tensor in reachable(torch.Tensor):
            for storage in storages_of([tensor, gradient_of(tensor)]):
                self._observer.adopt(storage)

    def _device(self, device: torch.device) -> int:
        if device not in self._devices:
            self._devices[device] = self._observer.name(str(device))
        return self._devices[device]
