"""When the pulse asks for an extra window."""

from torchblame.record.parts import Step
from torchblame.record.pulse.steering import Steering

MB = 1 << 20


def requests(*batches):
    """Each batch is step lengths, of which negative ones were observed, and a resident size."""
    asked = []
    steering = Steering(lambda: asked.append(number))
    for number, (lengths, size) in enumerate(batches):  # noqa: B007 - the request reads it
        steps = [
            Step("train", 0, 1, 0, abs(n), "", False, False, n < 0, n < 0, False) for n in lengths
        ]
        steering.add(steps, size)
    return asked


def test_a_steady_run_with_spikes_gets_no_extra_window():
    assert requests(*[([10, 11, 9, 500, 10, 12, 10, 10], 500 * MB)] * 20) == []


def test_a_shift_of_pace_gets_one_window():
    before, after = ([10] * 20, 500 * MB), ([30] * 20, 500 * MB)
    recorded = [-40] * 3 + [30] * 20, 500 * MB
    assert requests(before, before, after, recorded, after, after) == [2]


def test_climbing_memory_gets_a_window_at_each_tenth():
    sizes = [1000, 1050, 1090, 1110, 1150, 1200, 1230]
    assert requests(*(([10] * 30, size * MB) for size in sizes)) == [3, 6]
