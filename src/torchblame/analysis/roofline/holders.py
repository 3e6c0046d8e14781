"""Of operators that nest, the one that holds the count, so that no work is counted twice."""

import numpy as np
import polars as pl

from torchblame.analysis.model.intervals import Flags, Ints, at
from torchblame.analysis.roofline.formulas import KIND_OF, MATRIX_KINDS
from torchblame.store.schema import NONE

_MATRIX = [name for name, kind in KIND_OF.items() if kind in MATRIX_KINDS]
_PRODUCTS = [name for name, kind in KIND_OF.items() if kind == "product"]


def find_holders(parent: Ints, name: Ints, names: pl.Series) -> Ints:
    """For each operator, the row that holds its work: itself, an ancestor, or NONE.

    That is the outermost with a formula, unless it only passes the call on. Under autocast, vmap
    or a tensor subclass, it is the inner call that has the shapes and dtypes really used.
    """

    def named(wanted: list[str]) -> Flags:
        return np.isin(name, names.is_in(wanted).arg_true().to_numpy())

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

    holders = np.full(len(parent), NONE)
    rows = above = np.arange(len(parent))
    while len(rows):
        holders[rows[holds[above]]] = above[holds[above]]
        above = at(parent, above)
        rows, above = rows[above != NONE], above[above != NONE]
    return holders
