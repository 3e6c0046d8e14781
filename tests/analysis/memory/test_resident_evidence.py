"""What the process's size can and cannot say of a leak, on literal readings."""

import pytest
from ledgers import MIB, Program, bounded_buffer

from torchblame.store.schema import NONE
from torchblame.store.schema.memory import Growth

STEPS, BASE = 100, 200 * MIB


def record(resident, held, probes, steps=STEPS):
    """As the portable recorder sees line 1 keep 1 MiB a step. `probes` see line 2's container."""
    program = Program("windows", "cpu")
    program.run(bounded_buffer(program, MIB, length=steps), steps)
    rows, ends = program.rows, [row[0] for row in program.rows["step_memory"]]
    rows["step_memory"] = [
        (end, 0, NONE, NONE, NONE, BASE + resident(step)) for step, end in enumerate(ends)
    ]
    rows["memory_floors"] = [
        (ends[step], step + 1, BASE + resident(step), 0, BASE + held(step) if held else NONE)
        for step in range(3, steps, 4)
    ]
    rows["host_memory"] = [(ends[-1], BASE, 0, 2**40, 2**39, "machine")]
    for step, size in probes.items():
        kind, stack = (Growth.CONTAINER, 2) if size else (Growth.NOTHING, NONE)
        rows["growth"].append((ends[step], 4, kind, stack, 4 * size, 4, "log", NONE, NONE, 0))
    return program.reduce().detail


def rising(step):
    return step * MIB


def level(step):
    return min(step, 20) * MIB


def tensor_leaks(detail):
    return detail.devices[0].leaks.select("line", "growth_bytes", "confirmed").rows()


@pytest.mark.parametrize("steps", [STEPS, 63])  # which ends inside a window
@pytest.mark.parametrize("held", [rising, None, lambda step: rising(step) - 7 * MIB * (step > 56)])
def test_a_process_that_holds_more_and_more_bears_a_leak_out(held, steps):
    assert tensor_leaks(record(rising, held, {}, steps)) == [(1, MIB, True)]


def test_a_heap_that_fragments_around_full_buffers_is_no_lines_leak():
    detail = record(rising, level, {18: MIB})
    assert tensor_leaks(detail) == []
    assert detail.host.leaks.is_empty()
    assert detail.host.growth_bytes == pytest.approx(MIB, rel=0.01)


def test_a_leak_of_arrays_does_not_vouch_for_a_full_buffer_of_tensors():
    detail = record(rising, rising, {18: MIB})
    assert tensor_leaks(detail) == []
    assert detail.host.leaks.select("line", "growth_bytes").rows() == [(2, MIB)]


def test_a_cache_that_a_later_probe_finds_full_explains_nothing():
    detail = record(rising, rising, {18: MIB, 70: 0})
    assert tensor_leaks(detail) == [(1, MIB, True)]
    assert detail.host.leaks.is_empty()


def test_a_probe_that_saw_more_than_the_process_gains_hides_no_leak():
    assert tensor_leaks(record(rising, rising, {18: 2 * MIB})) == [(1, MIB, True)]


@pytest.mark.parametrize("period", [5, 12, 16, 30])
def test_a_list_that_is_cleared_now_and_then_is_no_leak_and_hides_none(period):
    def held(step):
        return rising(step) + step % period * 2 * MIB

    detail = record(rising, held, {18: 2 * MIB})
    assert tensor_leaks(detail) == [(1, MIB, True)]
    assert detail.host.leaks.is_empty()


def test_a_list_that_fills_again_in_a_second_epoch_is_no_leak():
    detail = record(lambda step: min(step, 49) * MIB, lambda step: step % 50 * MIB, {18: MIB})
    assert (detail.host.growth_bytes, detail.host.leaks.height) == (0, 0)


@pytest.mark.parametrize("probes", [{}, {18: MIB, 70: 0}])
def test_much_free_room_is_called_what_it_is(probes):
    leaks = record(rising, level, probes).host.leaks
    assert leaks.select("kind", "line", "growth_bytes").rows() == [("fragments", None, MIB)]


def test_a_leak_that_fills_free_room_at_the_end_is_still_one():
    detail = record(lambda step: min(step, 80) * MIB, rising, {18: MIB})
    assert detail.host.leaks.select("line", "growth_bytes").rows() == [(2, MIB)]
