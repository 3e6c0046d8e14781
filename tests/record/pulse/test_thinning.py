"""The per-step tables of a very long run, from the recorder to the reader."""

from types import SimpleNamespace

import polars as pl
import pytest
from scenes import Scene

from torchblame.record.parts import Step
from torchblame.record.pulse.thinning import StepThinning
from torchblame.record.rows import Rows
from torchblame.store.schema import TABLES

STEPS, PEAK_STEP = 400_000, 333_333


@pytest.fixture(scope="module")
def written():
    """Step n takes n + 1 ns, so the median says which steps were counted."""
    rows, now_ns = Rows(), 0
    thinning = StepThinning(SimpleNamespace(rows=rows))
    tables = {table: [] for table in ("steps", "step_memory", "step_device")}
    for number in range(STEPS):
        start_ns, now_ns, observed = now_ns, now_ns + number + 1, number % 100 < 3
        rows["step_device"].append((start_ns, 0, 0))  # a step late
        rows["step_memory"].append((now_ns, 0, 0, 9 if number == PEAK_STEP else 5, -1, 0))
        flags = False, False, observed, observed, False
        rows["steps"].append(Step("train", number, 1, start_ns, now_ns, "optimizer", *flags))
        if number % 997 == 0:
            thinning.tick(now_ns)
        if number % 4999 == 0 or number == STEPS - 1:
            thinning.before_write()
            for table, stored in tables.items():
                stored += map(tuple, rows.take(table))
    return {t: pl.DataFrame(rows, list(TABLES[t]), orient="row") for t, rows in tables.items()}


def test_late_steps_are_thinned_but_for_those_that_matter(written):
    steps = written["steps"]
    assert steps["step"].head(50_000).to_list() == list(range(50_000))
    assert all(table.height < 125_000 for table in written.values())
    assert steps["observed"].sum() == 0.03 * STEPS
    assert {PEAK_STEP, STEPS - 1} <= set(steps["step"])
    assert set(steps["end_ns"]) <= set(written["step_memory"]["time_ns"])
    assert set(steps.filter("observed")["start_ns"]) <= set(written["step_device"]["time_ns"])


def test_the_reader_gets_an_even_sample_and_the_true_count(written):
    scene = Scene()
    scene.rows.update({table: written[table].rows() for table in ("steps", "step_memory")})
    scene.name("cpu")
    run = scene.run()
    assert run.summary.seen == STEPS
    assert run.summary.median_ms == pytest.approx(STEPS / 2 / 1e6, rel=0.03)
    assert run.steps["observed"].mean() < 0.06
    assert {0, PEAK_STEP, STEPS - 1} <= set(run.steps["step"])
    assert "steps-sampled" in run.warnings["id"]
