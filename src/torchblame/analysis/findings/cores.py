"""Who shares the cores that a rank may use."""

from torchblame.analysis.model.run import Run


def ranks_on_the_cores(run: Run) -> int:
    """The first rank, and those that its affinity doesn't keep apart from it."""
    first = run.metas[0]
    seen = {
        meta.rank
        for meta in run.metas
        if (meta.role, meta.host, meta.bound_to) == ("main", first.host, first.bound_to)
    }
    return max(len(seen), 1 if first.bound_to else first.local_ranks or 1)


def cores_of_a_rank(run: Run) -> int | None:
    cores = run.metas[0].cpu_count
    return None if cores is None else max(cores // ranks_on_the_cores(run), 1)
