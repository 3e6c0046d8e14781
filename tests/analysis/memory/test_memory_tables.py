"""The memory analysis on literal ledgers, where every figure is exact."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ledgers import DEFAULT, MIB, Program, bounded_buffer, reduce_memory
from scenes import LOOP, Scene, ns

from torchblame.analysis.link import cuts
from torchblame.analysis.memory import Memory, ProcessMemory, memory_json
from torchblame.analysis.model.stages import Part
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, Role
from torchblame.store.tables import process_from_rows


@pytest.fixture(autouse=True, params=["whole", "cut"])
def windows(request, monkeypatch):
    """Every case also holds when the ledger is read in three windows."""
    monkeypatch.setattr(cuts, "WINDOW_ROWS", cuts.WINDOW_ROWS)
    monkeypatch.setattr(Program, "cut", request.param == "cut")


LEDGERS = pytest.mark.parametrize(("ledger", "device"), [("whole", "cpu"), ("windows", "cuda:0")])
SIZES = pytest.mark.parametrize("size", [4, MIB])


@LEDGERS
@SIZES
@pytest.mark.parametrize("steps", [5, 100])
def test_a_kept_block_grows_on_its_line(ledger, device, size, steps):
    program, previous = Program(ledger, device), []

    def body(step):
        program.allocate(1, size)
        fresh = program.allocate(2, size)
        program.free(*previous)
        previous[:] = [fresh]

    assert program.run(body, steps).growth() == {1: size}


def until_next_step(program, size):
    return bounded_buffer(program, size, length=1)


def short_buffer(program, size):
    return bounded_buffer(program, size, length=4)


def cleared_each_epoch(program, size):
    kept = []

    def body(step):
        if step % 35 == 0:
            program.free(*kept)
            kept.clear()
        kept.append(program.allocate(1, size))

    return body


def first_step_only(program, size):
    return lambda step: [program.allocate(1, size) for _ in range(8) if step == 0]


def cache_that_fills(program, size):
    return lambda step: step < 10 and program.allocate(1, size)


@LEDGERS
@SIZES
@pytest.mark.parametrize(("observed", "steps"), [(DEFAULT, 100), (range(70), 70)])
@pytest.mark.parametrize(
    "healthy",
    [
        until_next_step,
        short_buffer,
        bounded_buffer,
        cleared_each_epoch,
        first_step_only,
        cache_that_fills,
    ],
)
def test_what_is_bounded_does_not_leak(ledger, device, size, observed, steps, healthy):
    program = Program(ledger, device, observed)
    assert program.run(healthy(program, size), steps).growth() == {}


def test_a_leak_shows_beside_a_buffer_on_the_same_line():
    program = Program()
    buffer = short_buffer(program, MIB)
    program.run(lambda step: (buffer(step), program.allocate(1, 3 * MIB)), 40)
    assert program.growth() == {1: 3 * MIB}


def test_windows_alone_cannot_tell_a_leak_from_a_long_buffer_beside_it():
    program = Program("windows", "cuda:0")
    buffer = bounded_buffer(program, MIB)
    leaks = program.run(lambda step: (buffer(step), program.allocate(2, MIB)), 100).memory().leaks
    assert 2 in leaks["line"]
    assert 1 not in leaks.filter("confirmed")["line"]


def test_a_leak_that_no_window_sees_is_averaged_over_its_period():
    program = Program()
    program.run(lambda step: step % 10 == 9 and program.allocate(1, 10 * MIB), 55)
    assert program.growth() == {1: MIB}


def test_the_last_few_snapshots_kept_between_windows_are_no_leak():
    program = Program()
    keep = bounded_buffer(program, MIB, length=3)
    assert program.run(lambda step: step % 10 == 9 and keep(step), 59).growth() == {}


def test_a_leak_freed_at_teardown_or_in_a_killed_run_still_counts():
    program, kept = Program(), []
    program.run(lambda step: kept.append(program.allocate(1, MIB)), 30)
    assert program.growth(complete=False) == {1: MIB}
    program.catch_up()
    program.free(*kept)
    assert program.growth() == {1: MIB}


def test_growth_is_unknown_in_a_run_too_short_to_tell():
    program = Program()
    program.run(lambda step: program.allocate(1, MIB), 3)
    assert "growth_bytes" not in program.reduce().charges.columns


@pytest.mark.parametrize(("device", "peak"), [("cpu", 9), ("cuda:0", 10)])
def test_freeing_an_older_block_takes_nothing_from_a_line(device, peak):
    program = Program("windows", device, observed={2})
    old, _ = program.allocate(1, 9 * MIB), program.allocate(1, MIB)

    def body(step):
        if step == 2:
            program.free(old)
            program.free(program.allocate(2, 8 * MIB))

    memory = program.run(body, 4).memory()
    assert program.charged("alloc_bytes") == {2: 8 * MIB}
    assert memory.recorded_peak.bytes == peak * MIB
    assert memory.step_curve["bytes"][0] == peak * MIB
    assert memory.step_curve["bytes"].min() == (peak - 9) * MIB
    assert memory.whole == (device != "cpu")


def test_the_peak_splits_by_role_and_counts_a_shared_storage_once():
    program = Program()
    weight, buffer = program.allocate(1, 1000), program.allocate(1, 30)

    def body(step):
        gradient = program.allocate(3, 700)
        program.free(program.allocate(4, 50))
        for _ in range(2):
            program.label(weight, Role.PARAMETER)
        program.label(gradient, Role.GRADIENT)
        program.label(buffer, Role.BUFFER)
        program.free(gradient)
        # The address is used again, and the label must not follow it.
        program.free(program.allocate(5, 10))

    peak = program.run(body, 5).memory().peak
    assert peak.bytes == 1780
    assert [peak.parts[part] for part in ("parameters", "gradients")] == [1000, 700]
    assert peak.parts["activations"] + peak.parts["other"] == 80
    assert program.charged("peak_bytes") == {1: 1030, 3: 700, 4: 50}


def test_a_model_that_is_built_and_then_moved_away_is_no_activation():
    scene = Scene(ledger="whole")
    scene.op("aten::empty", 1, 2, "1")
    for ms, size in ((1.5, MIB), (3, -MIB)):
        row = LOOP, ns(ms), scene.name("cpu"), 1, size, scene.stack("1"), NONE, NONE
        scene.rows["allocs"].append(row)
    scene.op("aten::mm", 11, 12, "2")
    scene.step(10, 20)
    parts = scene.run().memory.devices["cpu"].peak.parts
    assert (parts["activations"], parts["other"]) == (0, MIB)


def test_weights_that_the_allocator_never_saw_are_in_the_peak():
    program = Program()

    def body(step):
        program.free(program.allocate(1, 300 if step < 9 else 400))
        if step in program.observed:
            program.label(999, Role.PARAMETER, size=5000)

    memory = program.run(body, 12).memory()
    assert (memory.recorded_peak.bytes, memory.recorded_peak.parts["parameters"]) == (5300, 5000)
    assert memory.peak_bytes == 5400
    assert set(memory.run_curve["live_bytes"]) == {5000}


@pytest.mark.parametrize("spike", [1, 20])
def test_a_higher_peak_outside_the_recorded_steps_has_its_step_and_line(spike):
    program = Program()
    line_and_size = {spike: (7, 64 * MIB)}
    program.run(lambda step: program.free(program.allocate(*line_and_size.get(step, (1, MIB)))), 30)
    memory = program.memory()
    assert (memory.recorded_peak.bytes, memory.peak_bytes) == (MIB, 64 * MIB)
    assert (memory.peak_at.step, memory.peak_at.line) == (spike, 7)


def test_a_trace_without_addresses_gives_a_peak_and_says_what_it_lacks():
    program = Program("windows", "cuda:0", addresses=False)

    def body(step):
        first, second = program.allocate(1, 100), program.allocate(2, 100)
        program.free(second, program.allocate(3, 40))
        program.free(program.allocate(4, 500), first)

    part = program.run(body, 7).reduce()
    assert program.charged("peak_bytes") == {1: 100, 4: 500}
    assert part.detail.devices[0].peak.parts["parameters"] is None
    assert "growth_bytes" not in part.charges.columns
    assert [notice.id for notice in part.warnings] == ["memory-partial"]


@pytest.mark.parametrize(("ledger", "holders"), [("whole", [(1, 21 * MIB)]), ("windows", None)])
def test_out_of_memory_between_windows(ledger, holders):
    program = Program(ledger)
    program.run(lambda step: program.allocate(1, MIB), 20)
    program.allocate(1, MIB)
    program.rows["ooms"].append((program.now + 1, 0, 512 * MIB, 2, "can't allocate"))
    program.catch_up()
    program.end_step("error")
    failure = program.memory().out_of_memory
    assert (failure.at.step, failure.at.line, failure.requested_bytes) == (20, 2, 512 * MIB)
    assert (failure.live and failure.live.holders.select("line", "bytes").rows()) == holders


def test_the_peak_of_a_step_that_failed_is_not_lost():
    program = Program()
    program.run(lambda step: program.free(program.allocate(1, MIB)), 4)
    program.free(program.allocate(2, 64 * MIB))
    program.end_step("error")
    memory = program.memory()
    assert (memory.peak_bytes, memory.peak_at.step, memory.peak_at.line) == (64 * MIB, 4, 2)


def test_totals_give_what_was_live_before_the_first_event():
    program = Program("windows", "cuda:0", observed={2})
    memory = program.run(lambda step: program.allocate(1, MIB), 3).memory()
    assert memory.step_curve["bytes"].to_list() == [2 * MIB, 3 * MIB, 3 * MIB]


@LEDGERS
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(-4, 9), max_size=8), min_size=8, max_size=8))
def test_the_peak_is_the_true_one_and_its_lines_add_up(ledger, device, steps):
    """A positive number allocates on that line; any other frees one of the live blocks."""
    program, highest, recorded = Program(ledger, device, observed={2, 3, 6, 7}), 0, 0
    for actions in steps:
        for action in [1, *actions]:
            before = program.total
            if action > 0:
                program.allocate(action, action * MIB)
            elif program.live:
                program.free(list(program.live)[action % len(program.live)])
            highest = max(highest, program.total)
            if program.step in program.observed:
                recorded = max(recorded, before, program.total)
        program.end_step()
    part = program.reduce()
    [memory] = part.detail.devices
    assert (memory.peak_bytes, memory.recorded_peak.bytes) == (highest, recorded)
    assert part.charges["peak_bytes"].sum() == (highest if memory.peak else recorded)


def test_a_peak_that_is_barely_higher_keeps_the_recorded_steps_lines():
    program = Program("windows", "cuda:0")
    program.run(lambda step: program.free(program.allocate(1, 100 * MIB + (step == 20) * MIB)), 30)
    memory = program.memory()
    assert (memory.peak_bytes, memory.peak.bytes, memory.peak_at.line) == (101 * MIB, 101 * MIB, 1)
    assert program.charged("peak_bytes") == {1: 100 * MIB, NONE: MIB}


def test_a_peak_that_only_the_totals_saw_has_no_holders():
    program = Program("windows", "cuda:0")
    weight = program.allocate(1, MIB)

    def body(step):
        program.free(program.allocate(2, (64 if step == 20 else 8) * MIB))
        if step in program.observed:
            program.label(weight, Role.PARAMETER)

    memory = program.run(body, 30).memory()
    shown = memory_json(Memory({"cuda:0": memory}, [memory], memory.leaks, []))["cuda:0"]
    assert (shown["peak_bytes"], shown["peak_at"]["step"], shown["holders"]) == (65 * MIB, 20, None)
    parts = [shown[f"{part}_bytes"] for part in ("parameters", "activations", "other")]
    assert parts == [MIB, None, 64 * MIB]
    assert shown["recorded_peak"]["bytes"] == 9 * MIB


@pytest.mark.parametrize(
    ("ledger", "device"), [("whole", "cpu"), ("windows", "cuda:0"), ("windows", "cpu")]
)
@pytest.mark.parametrize("by_collector", [True, False])
def test_what_only_the_collector_frees_waits_in_a_cycle(ledger, device, by_collector):
    """Otherwise a list is cleared just before a collection, which frees some other tensor."""
    program, kept = Program(ledger, device), []

    def body(step):
        program.now += 10**6
        if step % 25 == 24:
            start = program.now
            program.free(*kept)
            if not by_collector:
                start = program.now = program.now + 10**6
            tensors = len(kept) if by_collector else 1
            program.rows["collections"].append((start, program.now + 1, tensors))
            kept.clear()
        kept.append(program.allocate(1, MIB))

    memory = program.run(body, 100).memory()
    found = memory.cycles.select("line", "step_bytes", "waiting_bytes").rows()
    assert found == [(1, MIB, pytest.approx(25 * MIB, rel=0.1))] * by_collector
    assert memory.leaks.is_empty()


def test_nothing_recorded_gives_no_figures():
    meta = ProcessMeta(id="p", recorder="native")
    assert reduce_memory(process_from_rows(meta, {})) == Part(ProcessMemory([], None))
