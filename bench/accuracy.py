"""Reported against planted costs, at the default schedule: `python -m bench.accuracy`."""

import json
import statistics
import sys
import tempfile
import time

from bench.common import TORCHBLAME, print_table, run

RUNS = 5
RECORDED = range(2, 7)
SHORT_RUN_STEPS = 30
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


def small_loop_program():
    """A loop of plain Python that is about 4% of the step. Prints its untraced time a step."""
    import torch

    torch.set_num_threads(1)
    model, batch = torch.nn.Linear(1024, 1024), torch.randn(1024, 1024)
    optimizer, lengths = torch.optim.SGD(model.parameters(), lr=0), []
    for _ in range(SHORT_RUN_STEPS):
        start, total = time.perf_counter(), 0
        for number in range(25_000):  # small loop
            total += number * number  # small loop
        lengths.append(time.perf_counter() - start)
        model(batch).square().mean().backward()
        optimizer.step()
    print(1000 * statistics.fmean(lengths[RECORDED.stop :]))


def scattered_program():
    """Prints the time of a line that comes in thousands of short pieces, and of one long one."""
    import torch

    weight, truth = torch.ones(1, requires_grad=True), {"scattered": 0.0, "long": 0.0}
    optimizer = torch.optim.SGD([weight], lr=0)
    while truth["scattered"] < 30_000:
        start = time.perf_counter()
        sum(range(100_000))  # scattered
        truth["scattered"] += 1000 * (time.perf_counter() - start)
        time.sleep(0.002)
        weight.sum().backward()
        optimizer.step()
    start = time.perf_counter()
    time.sleep(3)  # long
    truth["long"] = 1000 * (time.perf_counter() - start)
    print(json.dumps(truth))


def record(*program):
    with tempfile.TemporaryDirectory() as out:
        printed = run(*TORCHBLAME, "run", "--out", out, *program).stdout
        return printed, json.loads(run(*TORCHBLAME, "report", out, "--json").stdout)


def on_marked(lines, marker, key):
    return sum(row[key] for row in lines if (row["source"] or "").endswith(f"# {marker}"))


def small_loop_error():
    printed, report = record("--recorder", "portable", "-m", "bench.accuracy", "small_loop")
    loop_ms = on_marked(report["lines"], "small loop", "python_ms") / report["steps"]["recorded"]
    assert "python-hot-line" not in [finding["id"] for finding in report["findings"]]
    return loop_ms / float(printed) - 1


def budget_errors(recorder):
    printed, report = record("--recorder", recorder, "-m", "bench.accuracy", "scattered")
    lines = report["budget"]["lines"]
    truth = json.loads(printed).items()
    return [f"{on_marked(lines, name, 'total_ms') / ms - 1:+.1%}" for name, ms in truth]


def errors_of_one_run():
    printed, report = record("-m", "bench.accuracy", "planted")

    def reported(marker, key):
        return on_marked(report["lines"], marker, key)

    errors = {
        name: reported(name, "python_ms") / ms - 1 for name, ms in json.loads(printed).items()
    }
    on_lines_ms = sum(row["total_ms"] for row in report["lines"] if row["file"])
    errors["all lines against the step"] = on_lines_ms / report["steps"]["recorded_ms"] - 1
    planted_bytes = TEMPORARY_BYTES * len(RECORDED)
    errors["a 64 MiB temporary"] = reported("temporary", "alloc_bytes") / planted_bytes - 1
    errors["a Python loop that is 4% of the step, portable recorder"] = small_loop_error()
    return errors


def main():
    runs = [errors_of_one_run() for _ in range(RUNS)]
    rows = []
    for name in runs[0]:
        errors = [abs(errors[name]) for errors in runs]
        rows.append([name, f"{statistics.median(errors):.1%}", f"{max(errors):.1%}"])
    print_table(f"Error over {RUNS} runs", ["planted cost", "median", "worst"], rows)

    rows = [[recorder, *budget_errors(recorder)] for recorder in ("native", "portable")]
    print_table("Error in the budget", ["recorder", "30 s in short pieces", "3 s in one"], rows)

    _, report = record("examples/finetune_distilgpt2.py")
    backward = [row for row in report["lines"] if row["backward_ms"]]
    linked_ms = sum(
        r["backward_ms"] for r in backward if r["file"] and "backward" not in r["source"]
    )
    share = linked_ms / sum(row["backward_ms"] for row in backward)
    print_table("distilgpt2", ["", "share"], [["backward time on forward lines", f"{share:.2%}"]])


if __name__ == "__main__":
    globals()[f"{sys.argv[1]}_program"]() if sys.argv[1:] else main()
