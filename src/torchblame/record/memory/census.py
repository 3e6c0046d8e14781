"""Says which storages are parameters, gradients, optimizer state and buffers."""

from collections.abc import Iterable, Iterator

import torch
from torch.optim import Optimizer

from torchblame.record.observers.protocols import Observer
from torchblame.record.program.module_names import live_instances, members
from torchblame.record.rows import Rows
from torchblame.store.schema import NONE, Role

# Optimizers that run inside backward step once for each parameter.
_MOST_FULL_IN_A_STEP = 4


def storages_of(value: object) -> Iterator[torch.UntypedStorage]:
    """Those behind a tensor, a sharded one, or a list of them. Runs no operator."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from storages_of(item)
    elif isinstance(value, torch.Tensor):
        if hasattr(type(value), "__tensor_flatten__"):
            parts = value.__tensor_flatten__()[0]  # type: ignore[attr-defined]
            yield from storages_of([getattr(value, name, None) for name in parts])
        elif torch._C._has_storage(value) and not torch._is_functional_tensor(value):
            try:
                storage = value.untyped_storage()
            except RuntimeError:  # inside a torch.func transform
                return
            if storage.device.type != "meta":
                yield storage


class Census:
    def __init__(self, observer: Observer, rows: Rows, optimizers: Iterable[Optimizer]) -> None:
        self.taken_in_step = 0
        self._optimizers = optimizers
        self._observer = observer
        self._rows = rows["storages"]
        self._devices: dict[torch.device, int] = {}

    def take_in_step(self, now_ns: int, stepped: Optimizer | None) -> None:
        self.taken_in_step += 1
        if self.taken_in_step <= _MOST_FULL_IN_A_STEP:
            self.take(now_ns)
        else:
            self._take(now_ns, [stepped] if stepped else list(self._optimizers), with_modules=False)

    def take(self, now_ns: int) -> None:
        self._take(now_ns, list(self._optimizers), with_modules=True)

    def _take(self, now_ns: int, optimizers: list[Optimizer], with_modules: bool) -> None:
        seen: set[int] = set()

        def label(value: object, role: Role, module: int) -> None:
            for storage in storages_of(value):
                address = storage.data_ptr()
                if address and address not in seen:
                    seen.add(address)
                    device = self._device(storage.device)
                    self._rows.append((now_ns, device, address, storage.nbytes(), role, module))

        owners: dict[int, int] = {}

        def label_parameter(parameter: torch.Tensor, module: int) -> None:
            if id(parameter) not in owners:
                owners[id(parameter)] = module
                label(parameter, Role.PARAMETER, module)
                if parameter.is_leaf:
                    label(parameter.grad, Role.GRADIENT, module)

        # A tensor subclass's own code must not run on our account.
        with torch._C.DisableTorchFunction():
            for module, number in self._observer.modules() if with_modules else ():
                for _, parameter in members(module, "_parameters"):
                    label_parameter(parameter, number)
                for _, buffer in members(module, "_buffers"):
                    label(buffer, Role.BUFFER, number)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    for parameter in group["params"]:
                        label_parameter(parameter, NONE)
                for parameter, state in list(optimizer.state.items()):
                    values = list(state.values()) if isinstance(state, dict) else state
                    label(values, Role.OPTIMIZER_STATE, owners.get(id(parameter), NONE))

    def adopt_older_tensors(self) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in live_instances(torch.Tensor):
                for storage in storages_of([tensor, tensor.grad if tensor.is_leaf else None]):
                    self._observer.adopt(storage)

    def _device(self, device: torch.device) -> int:
        if device not in self._devices:
            self._devices[device] = self._observer.name(str(device))
        return self._devices[device]
