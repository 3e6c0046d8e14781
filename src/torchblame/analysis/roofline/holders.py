"""Of operators that nest, the one that holds the count, so that no work is counted twice."""

import numpy as np
import polars as pl

from torchblame.analysis.model.intervals import Flags, Ints, fold_up
from torchblame.analysis.roofline.formulas import KIND_OF, MATRIX_KINDS
from torchblame.store.schema import NONE

_MATRIX = [name for name, kind in KIND_OF.items() if kind in MATRIX_KINDS]
_PRODUCTS = [name for name, kind in KIND_OF.items() if kind == "product"]


def find_holders(parent: Ints, name: Ints, names: pl.Series) -> Ints:
    """For each operator, the row that holds its work: itself, an ancestor, or NONE.

    That is the outermost with a formula, unless it only passes the call on. Under autocast, vmap
    or a tensor subclass, it is the inner call that has the shapes and dtypes really used.
    """
    listed = name.clip(NONE, len(names))

    def named(wanted: list[str]) -> Flags:
        flags = np.append(names.is_in(wanted).fill_null(False).to_numpy(), False)
        return flags.take(listed)

    known, matrix, product = named(list(KIND_OF)), named(_MATRIX), named(_PRODUCTS)
    # A product is worked out by in-place ones, but vmap turns it into a whole other product.
    whole_product = named([op for op in _PRODUCTS if not op.endswith("_")])
    holds = known.copy()
    inner = np.flatnonzero(known)
    outer = parent[inner]
    while (nested := outer != NONE).any():
        inner, outer = inner[nested], outer[nested]
        passes_on = (name[inner] == name[outer]) | (matrix[inner] & ~matrix[outer])
        holds[outer[passes_on | (whole_product[inner] & product[outer])]] = False
        outer = parent[outer]

    # An ancestor's row is before its descendants', so the outermost is the least.
    nobody = len(parent)
    holders = fold_up(parent, np.where(holds, np.arange(len(parent)), nobody), np.minimum)
    return np.where(holders == nobody, NONE, holders)
