"""The host's memory grows every step, by something other than tensors."""

from collections.abc import Iterator

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.findings.memory import tensor_leak
from torchblame.analysis.findings.memory.kept import kept_by
from torchblame.analysis.model.wording import amount

ID = "host-memory-leak"

_KEEP_LESS = "Keep a summary or only the latest (`deque(maxlen=…)`), or write them to disk."
_WORDS = {
    "numpy": ("Every step keeps {} more of this line's NumPy arrays", _KEEP_LESS),
    "python": ("Every step keeps {} more of this line's Python objects", _KEEP_LESS),
    "container": ("Every step keeps {} more in arrays and Python objects", _KEEP_LESS),
    "graph": (
        "This line keeps every step's autograd graph, and the host's memory grows by {} a step",
        "Use the tensor's `.item()` or `.detach()` here.",
    ),
    "fragments": (
        "The host's memory grows by {} a step as malloc's heap fragments, and no line keeps it",
        "Set `MALLOC_MMAP_THRESHOLD_=65536`, so that large blocks go back to the system, or pad "
        "inputs to a few sizes.",
    ),
    "unknown": (
        "The host's memory grows by {} a step, on no line that could be found",
        "Look at work that runs only now and then, and at native libraries' caches, which inputs "
        "of ever new shapes fill.",
    ),
}


def _keepers_of_reported_tensors(facts: Facts) -> set[tuple[str, int]]:
    reported = facts.lines_named_by(tensor_leak.ID)
    leaks = facts.run.memory.leaks.drop_nulls("kept_file").to_dicts() if facts.run.memory else []
    return {(t["kept_file"], t["kept_line"]) for t in leaks if (t["file"], t["line"]) in reported}


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    hosts = run.memory.hosts if run.memory else []
    leaks = [(leak, host.rank) for host in hosts for leak in host.leaks.to_dicts()]
    said, keep_tensors = set(), _keepers_of_reported_tensors(facts)
    for leak, rank in sorted(leaks, key=lambda pair: -pair[0]["growth_bytes"]):
        if (place := (leak["file"], leak["line"])) in said:
            continue
        if leak["kind"] == "graph" and place in keep_tensors:  # one fix ends both
            continue
        said.add(place)
        growth, (evidence, fix) = leak["growth_bytes"], _WORDS[leak["kind"]]
        yield Finding(
            f"{evidence.format(amount(growth))}: {amount(10_000 * growth)} after 10,000 steps."
            + kept_by(leak),
            fix,
            *place,
            facts.module_of(*place),
            rank if run.ranks.height > 1 else None,
            saving_bytes=growth,
        )
