"""What the pulse costs in time, and on disk in a simulated month: `python -m bench.pulse`."""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from bench.common import folder_bytes, print_table

DAY_NS = 86_400 * 10**9


def part_context(out, recorder):
    from torchblame.record.observers.choice import open_observer
    from torchblame.record.program.describe import new_meta
    from torchblame.record.rows import Rows
    from torchblame.record.settings import Settings

    settings = Settings(out=out, run_id="bench", recorder=recorder, memory=False)
    meta, rows = new_meta(settings, "main"), Rows()
    return SimpleNamespace(
        settings=settings,
        meta=meta,
        rows=rows,
        observer=open_observer(settings, rows, meta),
        folder=Path(out, meta.id),
        clock=time.perf_counter_ns,
        request_window=lambda: False,
    )


def time_cost(workload, recorder, pairs, seconds=1.6):
    """One process trains with the pulse alone on and off by turns, each long enough for a beat."""
    from bench import workloads
    from torchblame.record.parts import Step
    from torchblame.record.pulse import pulses, thread_sampler
    from torchblame.record.pulse.part import PulsePart

    pulses._CLOSE_LOOK_NS = 0  # paid once in a run
    thread_sampler._TICK_S = pulses._LONGEST_TICK_S  # as after its first half minute
    train, clock = workloads.build(workload), time.perf_counter_ns

    def turn(part):
        start_ns = end_ns = clock()
        cpu_ns, steps = time.process_time_ns() - time.thread_time_ns(), 0
        while end_ns - start_ns < seconds * 1e9:
            train()
            step = Step("train", steps, 1, end_ns, end_ns := clock(), "", *[False] * 5)
            if part:
                part.step_ended(step)
            steps += 1
        if part:
            part.tick(end_ns)  # the writer's thread would hold the GIL for this long
        length_ns = clock() - start_ns
        others_ns = time.process_time_ns() - time.thread_time_ns() - cpu_ns
        return length_ns / steps, others_ns / length_ns

    with tempfile.TemporaryDirectory() as out:
        context, ratios, cores = part_context(out, recorder), [], []
        turn(None)
        for _ in range(pairs):
            before, context.meta.start_ns = turn(None), clock()
            part = PulsePart(context)
            during = turn(part)
            part.close()
            ratios.append(during[0] / before[0] - 1)
            cores.append(during[1] - before[1])
        context.observer.close()
    error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    return f"{statistics.mean(ratios):+.2%} ± {error:.2%}", f"{statistics.median(cores):.2%}"


def month(step_ms, days):
    """Everything but the windows, through the real writer, on a made-up clock.

    The loop has 20,000 stacks, eight threads wait, and one step in 500 is long. Between two writes
    there are at most 2,000 samples, which then stand for more time each.
    """
    from torchblame.record.output.sink import Sink
    from torchblame.record.parts import Step
    from torchblame.record.pulse.counts import StackTree
    from torchblame.record.pulse.resident import ResidentLog
    from torchblame.record.pulse.samples import Taken
    from torchblame.record.pulse.stretches import Stretches
    from torchblame.record.pulse.thinning import StepThinning

    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as out:
        context = part_context(out, "portable")
        rows, tree = context.rows, StackTree(context.observer.child_stack)
        tree.add(Taken(stacks=[(n // 3 - 1, ("model.py", "f", n % 900)) for n in range(20_000)]))
        stretches, thinning = Stretches(rows, tree, 0, 1), StepThinning(context)
        resident = ResidentLog(rows["resident"], context.folder, 0)
        sink = Sink(out, context.meta, context.observer, rows, [thinning.before_write])
        now_ns = number = 0
        while now_ns < days * DAY_NS:
            start_ns, steps = now_ns, []
            while now_ns - start_ns < max(5e9, 0.005 * start_ns):  # as the writer spaces its writes
                length = int(step_ms * 1e6 * chance.uniform(0.9, 1.1) * (1 if number % 500 else 20))
                now_ns += length
                steps.append(Step("train", number, 1, now_ns - length, now_ns, "", *[False] * 5))
                rows["step_cpu"].append((now_ns, length - number % 99_991, number % 9973))
                rows["step_memory"].append((now_ns, 0, 1 << 30, 1 << 31, 7, number % 999 << 12))
                rows["speed_probes"].append((now_ns, 5000 + length % 999))
                number += 1
            rows["steps"].extend(steps)
            tick_ns = max(13_000_000, (now_ns - start_ns) // 2000)
            samples = [
                (at_ns, tick_ns + chance.randrange(9999), 1, int(20_000 * chance.random() ** 3))
                for at_ns in range(start_ns, now_ns, tick_ns)
            ]
            samples += [(now_ns, now_ns - start_ns, thread, thread) for thread in range(2, 10)]
            stretches.add(samples, steps, now_ns)
            resident.add(now_ns, chance.randrange(1 << 20) << 12)
            sink.flush()
        context.observer.close()
        assert not sink.failed
        pulse_files = ("stretches.arrows", "pulse_counts.arrows", "resident.arrows")
        own = sum((context.folder / name).stat().st_size for name in pulse_files)
        return f"{number:,}", f"{own / 1e6:.1f}", f"{folder_bytes(out) / 1e6:.1f}"


def main(pairs=60, *steps_ms):
    rows = [
        [workload, recorder, *time_cost(workload, recorder, pairs)]
        for workload in ("lstm", "transformer")
        for recorder in ("native", "portable")
        if pairs
    ]
    header = ["workload", "recorder", "step time", "its threads' share of a core"]
    print_table("The pulse alone", header, rows)
    rows = [[f"{step_ms} ms", *month(step_ms, 30)] for step_ms in steps_ms or (1000, 200)]
    header = ["step", "steps", "stacks and memory, MB", "with the per-step tables, MB"]
    print_table("A simulated month of one rank, without windows", header, rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
