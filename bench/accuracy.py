"""Reported against planted costs, at the default schedule: `python -m bench.accuracy`."""

import json
import statistics
import sys
import tempfile
import time

from bench.common import TORCHBLAME, print_table, run

RUNS = 5
RECORDED = range(2, 7)
TEMPORARY_BYTES = 64 << 20


def planted_program():
    """Prints each planted line's time in the recorded steps, by the program's own clock."""
    import numpy
    import torch

    torch.set_num_threads(1)
    weight, tiny = torch.randn(256, 256, requires_grad=True), torch.ones(1)
    values = numpy.random.default_rng(0).random(2_000_000)
    optimizer = torch.optim.SGD([weight], lr=0)
    truth = dict.fromkeys(["sleep", "Python loop", "NumPy", "between tiny operators"], 0.0)
    for step in range(10):
        marks = [time.perf_counter()]
        time.sleep(0.02)  # sleep
        marks.append(time.perf_counter())
        sum(number * number for number in range(400_000))  # Python loop
        marks.append(time.perf_counter())
        numpy.sort(values)  # NumPy
        marks.append(time.perf_counter())
        between = 0.0
        for _ in range(400):
            tiny + tiny
            start = time.perf_counter()
            sum(range(3000))  # between tiny operators
            between += time.perf_counter() - start
        torch.ones(TEMPORARY_BYTES // 4)  # temporary
        (weight @ weight).sum().backward()
        optimizer.step()
        if step in RECORDED:
            for name, seconds in zip(truth, [*numpy.diff(marks), between], strict=True):
                truth[name] += 1000 * float(seconds)
    print(json.dumps(truth))


def record(*program):
    with tempfile.TemporaryDirectory() as out:
        printed = run(*TORCHBLAME, "run", "--out", out, *program).stdout
        return printed, json.loads(run(*TORCHBLAME, "report", out, "--json").stdout)


def errors_of_one_run():
    printed, report = record("-m", "bench.accuracy", "planted")

    def reported(marker, key):
        marked = [row for row in report["lines"] if (row["source"] or "").endswith(f"# {marker}")]
        return sum(row[key] for row in marked)

    errors = {
        name: reported(name, "python_ms") / ms - 1 for name, ms in json.loads(printed).items()
    }
    on_lines_ms = sum(row["total_ms"] for row in report["lines"] if row["file"])
    errors["all lines against the step"] = on_lines_ms / report["steps"]["recorded_ms"] - 1
    planted_bytes = TEMPORARY_BYTES * len(RECORDED)
    errors["a 64 MiB temporary"] = reported("temporary", "alloc_bytes") / planted_bytes - 1
    return errors


def main():
    runs = [errors_of_one_run() for _ in range(RUNS)]
    rows = []
    for name in runs[0]:
        errors = [abs(errors[name]) for errors in runs]
        rows.append([name, f"{statistics.median(errors):.1%}", f"{max(errors):.1%}"])
    print_table(f"Error over {RUNS} runs", ["planted cost", "median", "worst"], rows)

    _, report = record("examples/finetune_distilgpt2.py")
    backward = [row for row in report["lines"] if row["backward_ms"]]
    linked_ms = sum(
        r["backward_ms"] for r in backward if r["file"] and "backward" not in r["source"]
    )
    share = linked_ms / sum(row["backward_ms"] for row in backward)
    print_table("distilgpt2", ["", "share"], [["backward time on forward lines", f"{share:.2%}"]])


if __name__ == "__main__":
    planted_program() if sys.argv[1:] else main()
