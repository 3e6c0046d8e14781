"""Says how much each of the workers' batches counts.

Workers prefetch, so the batches that they make during a recorded step aren't the ones that it uses.
Their mean cost for a batch stands for each batch that the loop fetched in its recorded steps.
"""

from collections import Counter, defaultdict

import numpy as np
import polars as pl

from torchblame.analysis.link.events import ints
from torchblame.analysis.model.intervals import Intervals
from torchblame.analysis.model.stages import Notice, Outline
from torchblame.store.schema import NONE, SpanKind
from torchblame.store.tables import Process

_WARM_UP = 2  # batches, in which a worker sets up its shared memory and its queue


def batch_weights(main: Outline, workers: list[Process]) -> tuple[list[np.ndarray], list[Notice]]:
    """For each worker, a weight for each of its batches in time order."""
    fetches = _fetches(main.process)
    windows = Intervals(ints(main.windows, "start_ns"), ints(main.windows, "end_ns"))
    recorded = windows.covering(ints(fetches, "start_ns")) >= 0
    # The start and the end of an iteration are fetches with no name, and no batch.
    batches = fetches.filter(recorded, pl.col("key") != NONE, pl.col("text") != "")
    wanted = Counter(batches["key", "text"].iter_rows())
    made = [_fetches(worker)["key", "text"].rows() for worker in workers]
    cold = [_warming_up(batches) for batches in made]
    steady = [batch for own, first in zip(made, cold, strict=True) for batch in own[first:]]
    by_key = Counter(key for key, _ in steady)
    by_dataset = Counter(dataset for _, dataset in steady)

    key_weight: dict[int, float] = defaultdict(float)
    dataset_weight: dict[str, float] = defaultdict(float)
    unseen = set()
    for (key, dataset), count in wanted.items():
        if by_key[key]:
            key_weight[key] += count / by_key[key]
        elif by_dataset[dataset]:
            dataset_weight[dataset] += count / by_dataset[dataset]
        else:
            unseen.add(str(dataset))
    weights = [
        np.array([key_weight[key] + dataset_weight[dataset] for key, dataset in batches])
        for batches in made
    ]
    for own, first in zip(weights, cold, strict=True):
        own[:first] = 0
    if not unseen or not main.meta.whole_run:
        return weights, []
    message = (
        f"the DataLoader workers of {', '.join(sorted(unseen))} recorded no batch, so the wait for "
        "data isn't traced to their lines. Record more steps, or start before the workers do."
    )
    return weights, [Notice("workers-silent", message)]


def _warming_up(batches: list[tuple[int, str]]) -> int:
    """How many of a worker's first batches to leave out: none, unless enough like them follow."""
    first = batches[: 2 * _WARM_UP]
    return _WARM_UP if len(first) == 2 * _WARM_UP and len(set(first)) == 1 else 0


def _fetches(process: Process) -> pl.DataFrame:
    spans = pl.DataFrame(process.tables["spans"]).filter(pl.col("kind") == SpanKind.FETCH)
    names = pl.DataFrame(process.tables["names"]).unique("id")
    named = spans.join(names, left_on="name", right_on="id", how="left", maintain_order="left")
    return named.sort("start_ns", maintain_order=True)
