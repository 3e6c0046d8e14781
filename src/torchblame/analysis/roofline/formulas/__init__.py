"""The FLOPs and bytes of one call of an operator, from its inputs."""

import functools
import json
from math import isnan, nan

from torchblame.analysis.roofline.formulas.attention import ATTENTION
from torchblame.analysis.roofline.formulas.call import Call, Formula, Work
from torchblame.analysis.roofline.formulas.passes import COPIES, ELEMENTWISE, NORMS, REDUCTIONS
from torchblame.analysis.roofline.formulas.products import CONVOLUTIONS, PRODUCTS

__all__ = ["KIND_OF", "MATRIX_KINDS", "Work", "call_work"]

MATRIX_KINDS = ("product", "convolution", "attention")  # what tensor cores run, and MFU counts
_LARGEST = 2**56  # no real call comes near

_BY_KIND = {
    "product": PRODUCTS,
    "convolution": CONVOLUTIONS,
    "attention": ATTENTION,
    "norm": NORMS,
    "elementwise": ELEMENTWISE,
    "reduction": REDUCTIONS,
    "copy": COPIES,
}
_FORMULAS: dict[str, tuple[str, Formula]] = {
    name if "::" in name else f"aten::{name}": (kind, formula)
    for kind, formulas in _BY_KIND.items()
    for name, formula in formulas.items()
}
KIND_OF = {name: kind for name, (kind, _) in _FORMULAS.items()}


@functools.lru_cache(maxsize=4096)
def call_work(name: str, shapes: str | None, values: str | None, dtypes: str | None) -> Work | None:
    """From the JSON of its inputs; None where there is no formula, or they don't determine it."""
    if name not in _FORMULAS or not shapes:
        return None
    try:
        call = Call(*(json.loads(text or "[]") for text in (shapes, values, dtypes)))
        if not all(type(size) is int and size >= 0 for shape in call.shapes for size in shape):
            return None
        work = _FORMULAS[name][1](call)
        if not 0 <= work.flops < _LARGEST or not isinstance(work.dtype, str):
            return None
        moved = work.bytes if call.dtypes else nan
        return work._replace(bytes=moved) if isnan(moved) or 0 <= moved < _LARGEST else None
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError):
        return None
