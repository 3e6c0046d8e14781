"""Where torch's profilers would change the program by recording its operators' inputs.

Kineto holds a weak reference to each input until it stops. That keeps alive what `torch.func`'s
wrappers hold, and makes `swap_tensors` fail. And it asks each input for its sizes, which may run a
tensor subclass's Python.
"""

from collections.abc import Callable

import torch

from torchblame.record.hooking.compat import outside_compiler
from torchblame.record.hooking.patches import Patches
from torchblame.record.hooking.wrapping import between
from torchblame.record.observers.portable.catalog import Catalog

_RISKY_FUNCTIONS = {
    "__torch_dispatch__",
    "_flat_vmap",
    "_jvp_with_argnums",
    "_vjp_with_argnums",
    "grad_and_value_impl",
}


class ShapeRisks:
    def __init__(self, catalog: Catalog, release_tensors: Callable[[], None]) -> None:
        """`release_tensors` is called on the program's thread, just before it runs a risk."""
        self.seen = False
        self._release_tensors = release_tensors
        catalog.note_function = self._note_function
        self._patches = Patches()
        before = outside_compiler(lambda args, kwargs: release_tensors())
        after = outside_compiler(lambda args, result: None)
        self._patches.replace(torch._C, "_swap_tensor_impl", between(before, after))

    def _note_function(self, function: str) -> None:
        if not self.seen and function.rpartition(".")[2] in _RISKY_FUNCTIONS:
            self.seen = True
            self._release_tensors()

    def remove(self) -> None:
        self._patches.undo()
