import pickle
import warnings

import pytest
import torch.profiler
from hypothesis import given, settings
from hypothesis import strategies as st

import torchblame
from torchblame.record.steps.schedule import parse_schedule, schedule_from_torch

SMALL = st.integers(0, 6)
ARGUMENTS = st.fixed_dictionaries(
    {"wait": SMALL, "warmup": SMALL, "active": st.integers(1, 6)},
    optional={"repeat": SMALL, "skip_first": SMALL, "skip_first_wait": st.integers(0, 1)},
)
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def torchs(arguments):
    with warnings.catch_warnings(action="ignore"):  # of windows without a warm-up
        try:
            return torch.profiler.schedule(**arguments)
        except TypeError:  # skip_first_wait is newer than torch 2.4
            del arguments["skip_first_wait"]
            return torch.profiler.schedule(**arguments)


@seeded
@given(ARGUMENTS)
def test_every_step_means_what_it_does_to_torch(arguments):
    theirs, ours = torchs(arguments), torchblame.schedule(**arguments)
    steps = [*range(130), 10**9 + 7]
    assert [ours(step).name for step in steps] == [theirs(step).name for step in steps]


@seeded
@given(ARGUMENTS)
def test_torchs_object_text_and_pickle_all_give_the_same_schedule(arguments):
    theirs, ours = torchs(arguments), torchblame.schedule(**arguments)
    assert schedule_from_torch(theirs) == ours
    assert parse_schedule(str(ours)) == ours
    assert pickle.loads(pickle.dumps(ours)) == ours


@pytest.mark.parametrize(
    ("name", "value"),
    [("active", 0), ("wait", -1), ("warmup", 1.5), ("repeat", "2"), ("skip_first", None)],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        torchblame.schedule(**{"active": 1, name: value})
