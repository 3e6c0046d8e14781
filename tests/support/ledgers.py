"""Literal ledgers of memory, made by playing allocations."""

from collections import defaultdict, deque
from dataclasses import replace

import polars as pl

from torchblame.analysis.link import cuts
from torchblame.analysis.link.linker import open_process
from torchblame.analysis.memory import MEMORY
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import LARGE_BLOCK_BYTES, NONE
from torchblame.store.tables import process_from_rows

MIB = 2**20
DEFAULT = {*range(7), 60, 61, 62}


def reduce_memory(stored):
    if Program.cut:
        cuts.WINDOW_ROWS = max(stored.tables["allocs"].num_rows // 3, 4)
    process = open_process(stored)
    parts = [MEMORY.reduce(window) for window in process.linker.windows()]
    whole = MEMORY.gather(process, [part.detail for part in parts])
    charges = [part.charges for part in (*parts, whole) if part.charges is not None]
    return replace(whole, charges=pl.concat(charges, how="diagonal_relaxed") if charges else None)


class Program:
    """Plays allocations, and keeps the rows that a recorder with this kind of ledger would."""

    cut = False

    def __init__(self, ledger="whole", device="cpu", observed=DEFAULT, addresses=True):
        self.ledger, self.device, self.observed = ledger, device, observed
        self.addresses = addresses
        self.rows = defaultdict(list)
        self.now, self.step, self.start = 1000, 0, 1000
        self.live, self.written = {}, set()
        self.peak = (0, NONE)

    @property
    def total(self):
        return sum(size for _, size, _ in self.live.values())

    def write(self, time, address, size, line):
        total = self.total if self.device != "cpu" and self.addresses else NONE
        address = address if self.addresses else NONE
        self.rows["allocs"].append((1, time, 0, address, size, line, total, 2 * total))

    def allocate(self, line, size):
        self.now += 10
        address = min(set(range(1, len(self.live) + 2)) - set(self.live))
        self.live[address] = (self.now, size, line)
        self.peak = max(self.peak, (self.total, line))
        if self.step in self.observed:
            self.write(self.now, address, size, line)
            self.written.add(address)
        return address

    def free(self, *addresses):
        for address in addresses:
            self.now += 10
            _, size, _ = self.live.pop(address)
            whole = self.ledger == "whole"
            if address in self.written if whole else self.step in self.observed:
                self.write(self.now, address, -size, NONE)
            self.written.discard(address)

    def label(self, address, role, size=None):
        self.now += 10
        size = size or self.live[address][1]
        self.rows["storages"].append((self.now, 0, address, size, role, NONE))

    def catch_up(self):
        for address, (time, size, line) in self.live.items():
            if self.ledger == "whole" and address not in self.written and size >= LARGE_BLOCK_BYTES:
                self.write(time, address, size, line)
                self.written.add(address)

    def end_step(self, found_by="optimizer"):
        self.now += 10
        observed, warmup = self.step in self.observed, self.step < 2
        flags = (0, warmup, observed, observed and not warmup, 0)
        self.rows["steps"].append(("train", self.step, 1, self.start, self.now, found_by, *flags))
        self.rows["step_memory"].append((self.now, 0, self.total, *self.peak, NONE))
        self.step, self.start, self.peak = self.step + 1, self.now, (0, NONE)
        if self.step in self.observed:
            self.catch_up()

    def run(self, body, steps):
        for step in range(steps):
            body(step)
            self.end_step()
        return self

    def reduce(self, complete=True):
        if complete:
            self.catch_up()
        lines = range(20)
        rows = {
            **self.rows,
            "names": [(0, self.device)],
            "sources": [("train.py", "", "")],
            "frames": [(line, "train.py", "main", line, 0) for line in lines],
            "stacks": [(line, NONE, line, NONE) for line in lines],
        }
        meta = ProcessMeta(
            id="p", recorder="native", ledger=self.ledger, lines="sampled", complete=complete
        )
        return reduce_memory(process_from_rows(meta, rows))

    def memory(self, **options):
        [memory] = self.reduce(**options).detail.devices
        return memory

    def growth(self, **options):
        return dict(self.memory(**options).leaks.select("line", "growth_bytes").iter_rows())

    def charged(self, column):
        rows = self.reduce().charges.drop_nulls(column).group_by("stack").sum()
        return dict(rows.select("stack", column).iter_rows())


def bounded_buffer(program, size, length=20):
    kept = deque()

    def body(step):
        kept.append(program.allocate(1, size))
        if len(kept) > length:
            program.free(kept.popleft())

    return body
