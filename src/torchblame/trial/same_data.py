"""Whether two runs that were checked (see `inside/data_check.py`) got the same data."""

import collections
from collections.abc import Iterable

from torchblame.trial.brief import Event


def data_change(before: Iterable[Event], after: Iterable[Event]) -> str | None:
    """How the batches differ, or None. Workers that share out a stream only reorder it."""
    old_epochs, new_epochs = _epochs(before), _epochs(after)
    for number in sorted(old_epochs.keys() & new_epochs.keys()):
        old, new = old_epochs[number], new_epochs[number]
        old_batches, new_batches = ([e["digest"] for e in epoch] for epoch in (old, new))
        common = min(len(old), len(new))
        if old_batches[:common] == new_batches[:common]:
            continue
        dataset, workers = new[0]["dataset"], new[0]["workers"]
        if not new[0]["stream"] or workers == old[0]["workers"]:
            if workers == old[0]["workers"] or number != min(new_epochs):
                when = "after the first epoch"
            else:
                when = "in workers"
            return (
                f"{dataset} gives other batches {when}. A worker has its own copy of the dataset, "
                "which misses later changes, and repeats a random generator that is kept in it"
            )
        # Each worker may end on a short batch. An epoch that has ended has a last digest of None.
        longer = old_batches[-1] is None and len(new) > len(old) + workers
        shorter = new_batches[-1] is None and len(new) < len(old) - workers
        if longer or _repeats(new_batches[:common]) > _repeats(old_batches[:common]):
            return (
                f"each worker repeats the samples of {dataset}, an IterableDataset. "
                "Share them out with `get_worker_info()` first"
            )
        if shorter:
            return f"{dataset}, an IterableDataset, gives fewer samples in {workers} workers"
    return None


def _epochs(batches: Iterable[Event]) -> dict[int, list[Event]]:
    epochs = collections.defaultdict(list)
    for batch in batches:
        epochs[batch["epoch"]].append(batch)
    return epochs


def _repeats(digests: list[str | None]) -> int:
    return len(digests) - len(set(digests))
