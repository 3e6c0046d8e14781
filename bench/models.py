"""Do real models' standard loops get no finding, and the right one once a fault is put in?"""

import argparse
import contextlib
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import torchblame
from bench.common import print_table
from bench.model_loops import FAULTS
from torchblame.analysis.model.wording import place


def record(folder, loop, fault):
    out = folder / f"{loop.__name__}-{fault or 'healthy'}"
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(sys.stderr), torchblame.profile(out=out):
        loop(fault)
    return torchblame.load(out)


def judge(folder, loop):
    """A row of the table for the healthy loop, and one for each fault."""
    healthy = record(folder, loop, None)
    name, found = loop.__name__.replace("_", " "), healthy.findings["id"].to_list()
    yield name, "none", ", ".join(found) or "none", "", "", not found
    for fault, words in FAULTS[loop].items():
        run = record(folder, loop, fault)
        ids = run.findings["id"].to_list()
        if ids[:1] != [fault]:
            yield name, fault, ", ".join(ids) or "none", "", "", False
            continue
        first = run.findings.row(0, named=True)
        where = place(first["file"], first["line"]) if first["file"] else ""
        saving = f"{first['saving_ms']:.3g} of {run.summary.mean_ms:.3g} ms"
        yield name, fault, ", ".join(ids), where, saving, bool(where) and words in first["fix"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a new folder, in which to keep the recordings")
    parser.add_argument("--only", default="", help="the loops that have this in their names")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        loops = (loop for loop in FAULTS if args.only in loop.__name__)
        rows = [row for loop in loops for row in judge(args.keep or Path(scratch), loop)]
    print_table(
        "Findings on real models (target: none when healthy, and the fault first)",
        ("loop", "fault", "findings", "line", "saving a step", "right"),
        [(*row[:-1], "yes" if row[-1] else "NO") for row in rows],
    )
    print("\nEvery target is met." if all(row[-1] for row in rows) else "\nA TARGET IS MISSED.")


if __name__ == "__main__":
    main()
