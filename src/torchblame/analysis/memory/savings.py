"""What holds much of a peak without need."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.memory.blocks import live_at, live_curve
from torchblame.analysis.memory.ledger import Ledger
from torchblame.analysis.memory.results import Saving, SavingKind
from torchblame.analysis.model.stages import Outline, Phase
from torchblame.store.schema import NONE, Role

_LOSS_OPERATORS = ["aten::_log_softmax", "aten::_log_softmax_backward_data"]
_SOFTMAX_OPERATORS = ["aten::_softmax", "aten::_safe_softmax"]
_PRODUCT_OPERATORS = ["aten::bmm", "aten::baddbmm"]
_ALIKE = 0.05  # shifting the labels by a token changes the logits' size a little
_MOST_BLOCKS_BETWEEN = 24  # from a product to the softmax, and from there to the next


def find_savings(ledger: Ledger, peak_ns: int) -> Iterator[Saving]:
    """At the recorded steps' peak."""
    step = ledger.step_around(peak_ns)
    if step.is_empty():
        return
    start_ns, end_ns = step.select("start_ns", "end_ns").row(0)
    blocks = ledger.blocks.filter("seen", pl.col("died_ns") > start_ns, pl.col("born_ns") <= end_ns)
    blocks = ledger.process.with_lines(blocks.sort("born_ns")).with_columns(
        operator=ledger.process.text(blocks.sort("born_ns")["name"].fill_null(NONE)),
        live=(pl.col("born_ns") <= peak_ns) & (pl.col("died_ns") > peak_ns),
    )
    course = _Course(ledger, start_ns, end_ns, peak_ns)
    yield from _left_by_last_step(blocks, course, ledger.process)
    fresh = blocks.filter(pl.col("born_ns") >= start_ns, role=NONE)
    yield from _logits(fresh, course)
    yield from _attention(fresh, course)


class _Course:
    """Memory through the peak's step."""

    def __init__(self, ledger: Ledger, start_ns: int, end_ns: int, peak_ns: int) -> None:
        self.start_ns, self.end_ns = start_ns, end_ns
        self._curve = ledger.curve.filter(pl.col("time_ns").is_between(start_ns, end_ns))
        self.peak_bytes = int(live_at(ledger.curve, pl.Series([peak_ns])).item())

    def saving(self, kind: SavingKind, blocks: pl.DataFrame, at: pl.DataFrame) -> Saving:
        """Without those blocks, the peak may move elsewhere. `at` has the line in its first row."""
        theirs = live_at(live_curve(blocks, pl.DataFrame()), self._curve["time_ns"])
        without = int((ints(self._curve, "bytes") - theirs.to_numpy()).max(initial=0))
        held = int(blocks.filter("live")["bytes"].sum())
        file, line = at.select("file", "line").row(0)
        return Saving(kind, min(self.peak_bytes - without, held), held, self.peak_bytes, file, line)


def _left_by_last_step(blocks: pl.DataFrame, course: _Course, process: Outline) -> Iterator[Saving]:
    older = blocks.filter(
        "freed", pl.col("born_ns") < course.start_ns, pl.col("died_ns") <= course.end_ns
    )
    gradients = older.filter(role=Role.GRADIENT)
    if gradients["live"].any():
        at = _zero_grad_call(process, max(gradients.filter("live")["died_ns"]))
        yield course.saving(SavingKind.OLD_GRADIENTS, gradients, at)
    # Only what is made again in this step, and while the old one lives, is an output.
    outputs = older.filter("live", role=NONE, phase=Phase.FORWARD).drop_nulls("file")
    outputs = outputs.join(
        blocks.filter(pl.col("born_ns") >= course.start_ns), on=["file", "line"], how="semi"
    )
    if outputs.height:
        yield course.saving(SavingKind.OLD_OUTPUTS, outputs, outputs.sort(-pl.col("bytes")))


def _zero_grad_call(process: Outline, time_ns: int) -> pl.DataFrame:
    """One row: the line of an optimizer's call at that time. A module's leaves no span."""
    start = pl.col("start_ns")
    spans = process.table("spans").filter(start <= time_ns, start + pl.col("dur_ns") >= time_ns)
    calls = spans.filter(process.text(spans["name"]).str.starts_with("Optimizer.zero_grad#"))
    return process.with_lines(pl.DataFrame({"stack": [max(calls["stack"], default=NONE)]}))


def _logits(blocks: pl.DataFrame, course: _Course) -> Iterator[Saving]:
    losses = blocks.filter(pl.col("operator").is_in(_LOSS_OPERATORS)).sort(-pl.col("bytes"))
    if losses.is_empty():
        return
    size, loss_ns = losses["bytes"][0], losses["born_ns"].min()
    # They begin with the last run of such blocks before the loss, in this precision or half of it.
    ratio = pl.col("bytes") / size
    is_alike = ((ratio - 1).abs() <= _ALIKE) | ((2 * ratio - 1).abs() <= _ALIKE)
    before = blocks.filter(pl.col("born_ns") < loss_ns).tail(_MOST_BLOCKS_BETWEEN).filter(is_alike)
    alike = pl.concat([before.tail(3), blocks.filter(pl.col("born_ns") >= loss_ns, is_alike)])
    if alike["live"].any():
        yield course.saving(SavingKind.LOGITS, alike, losses)


def _attention(blocks: pl.DataFrame, course: _Course) -> Iterator[Saving]:
    """A softmax between two batched products, with the masks, casts and dropout around it."""
    forward = blocks.filter(phase=Phase.FORWARD)
    sizes = ints(forward, "bytes")
    products = ints(
        forward.select(row=pl.col("operator").is_in(_PRODUCT_OPERATORS).arg_true()), "row"
    )
    matrices = np.zeros(forward.height, dtype=bool)
    softmaxes = []
    for row in forward["operator"].is_in(_SOFTMAX_OPERATORS).arg_true():
        following = int(np.searchsorted(products, row))
        if 0 < following < len(products):
            first, last = products[following - 1 : following + 1]
            is_near = max(row - first, last - row) <= _MOST_BLOCKS_BETWEEN
            if is_near and sizes[row] in (sizes[first], 2 * sizes[first]):
                matrices[first:last] |= sizes[first:last] >= sizes[row] // 4
                softmaxes.append(row)
    if not softmaxes:
        return
    at = forward[softmaxes].sort(-pl.col("bytes"), maintain_order=True)
    lines = forward.filter(matrices).select("file", "line").unique()
    # Backward makes their gradients, which are charged to the same lines.
    gradients = blocks.filter(pl.col("bytes").is_in(at["bytes"].implode()), phase=Phase.BACKWARD)
    held = pl.concat(
        [forward.filter(matrices), gradients.join(lines, on=["file", "line"], how="semi")]
    )
    if held["live"].any():
        yield course.saving(SavingKind.ATTENTION, held, at)
