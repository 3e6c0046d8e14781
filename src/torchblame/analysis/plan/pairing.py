"""Settles what scales by finding each block again in a step of another size."""

import numpy as np
import polars as pl

from torchblame.analysis.model.stacks import gather
from torchblame.analysis.plan.scaling import ROUNDING_BYTES, UNSPLIT_BYTES, Floats, Scaling
from torchblame.analysis.plan.step import RecordedStep

_PLACE = ["function", "path", "operator", "kind", "role", "in_step"]
_HIGHEST_POWER = 2


def _named(step: RecordedStep, blocks: pl.DataFrame, start_ns: int) -> pl.DataFrame:
    """By what means the same in another process. The program may have been copied, and edited."""
    linked = step.linked
    named = blocks.select(
        *("function", "kind", "role", "bytes"),
        *gather(linked.modules.select("path"), blocks["module"]),
        operator=linked.text(blocks["name"]),
        in_step=pl.col("born_ns") >= start_ns,
    )
    return named.with_columns(nth=pl.int_range(pl.len()).over(_PLACE), alike=pl.len().over(_PLACE))


def sizes_in(step: RecordedStep, other: RecordedStep) -> Floats:
    """Each block's size in `other`, or NaN. An operator that made more there matches none."""
    return _matched(step, _named(other, other.blocks, other.start_ns), ["nth", "alike"])


def sizes_in_part(step: RecordedStep, blocks: pl.DataFrame, start_ns: int) -> Floats:
    """Likewise, for a step of the same process that was cut short."""
    return _matched(step, _named(step, blocks, start_ns), ["nth"])


def _matched(step: RecordedStep, theirs: pl.DataFrame, keys: list[str]) -> Floats:
    ours = _named(step, step.blocks, step.start_ns).drop("bytes")
    both = ours.join(
        theirs, on=[*_PLACE, *keys], how="left", nulls_equal=True, maintain_order="left"
    )
    return both["bytes"].cast(pl.Float64).to_numpy()


def settled(scaling: Scaling, sizes: Floats, factor: float, on_cpu: bool) -> Scaling:
    """`sizes` were measured at `factor` times the batch, which is less than 1."""
    size = scaling.bytes
    slack = 0 if on_cpu else np.where(sizes > UNSPLIT_BYTES, UNSPLIT_BYTES, ROUNDING_BYTES)
    # Where the allocator's rounding explains a difference, the shapes are the better witness.
    least, likely, most = scaling.at(factor)
    agrees = (least == most) & (np.abs(sizes - likely) <= slack + size - scaling.varying)
    fitted = ~np.isnan(sizes) & ~agrees
    ratio = np.where(fitted, sizes / size, 1).clip(max=1)
    # A fixed part and a linear one, or else a higher power.
    varying = (size * (1 - ratio) / (1 - factor)).clip(max=size)
    power = (np.log(ratio) / np.log(factor)).clip(1, _HIGHEST_POWER)
    return Scaling(
        size,
        np.where(fitted, varying, scaling.varying),
        np.where(fitted[:, None], power[:, None], scaling.powers),
        scaling.ceiling,
    )
