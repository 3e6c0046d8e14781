"""How fast `generate` ran."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from torchblame.analysis.device.pace import with_pace
from torchblame.analysis.model.analysis import Analysis
from torchblame.analysis.model.stages import Outline, Part


@dataclass(frozen=True)
class Generation:
    """Of the first rank that generates. Tokens are counted over all sequences, with padding."""

    requests: int
    prompt_tokens: int
    new_tokens: int
    prefill_ms: float | None  # the median time to a request's first token
    decode_ms: float | None  # the median time to each further one
    tokens_per_s: float  # the median request's new tokens over its whole time


def _measure(process: Outline) -> Generation | None:
    requests = process.table("generations")
    if requests.is_empty():
        return None
    steps = with_pace(process.steps, process.table("step_device"))
    tokens = requests["sequences"] * requests["new_tokens"]
    seconds = (requests["end_ns"] - requests["start_ns"]).clip(1) / 1e9
    return Generation(
        requests=requests.height,
        prompt_tokens=int((requests["sequences"] * requests["prompt_tokens"]).sum()),
        new_tokens=int(tokens.sum()),
        prefill_ms=_median_ms(steps.filter(stage="prefill")),
        decode_ms=_median_ms(steps.filter(stage="decode")),
        tokens_per_s=float(np.median((tokens / seconds).to_numpy())),
    )


def _median_ms(steps: pl.DataFrame) -> float | None:
    steady = steps if steps["warmup"].all() else steps.filter(~pl.col("warmup"))
    lengths = (steady["finish_ns"] - steady["begin_ns"]).to_numpy()
    return float(np.median(lengths)) / 1e6 if len(lengths) else None


GENERATION: Analysis[None, Generation | None, Generation | None] = Analysis(
    name="generation",
    gather=lambda process, windows: Part(_measure(process)),
    merge=lambda job, details: next(filter(None, details), None),
)
