import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from torchblame.analysis.model.intervals import Intervals, innermost, nest, subtract, sum_by, union

pairs = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 25)), max_size=14)
seeded = settings(derandomize=True, max_examples=150, deadline=None)


def intervals(rows):
    rows = sorted(rows, key=lambda row: (row[0], -row[1]))
    start = np.array([start for start, _ in rows], dtype=np.int64)
    return Intervals(start, start + np.array([length for _, length in rows], dtype=np.int64))


def moments(found):
    return [time for start, end in zip(*found, strict=True) for time in range(start, end)]


@seeded
@given(pairs)
def test_any_overlap_nests_strictly_and_counts_each_moment_once(rows):
    parent, nested = nest(intervals(rows))
    self_time = nested.length - sum_by(parent, nested.length, len(parent))
    assert (self_time >= 0).all()
    holders = innermost(nested, parent, np.arange(70))
    assert sum_by(holders, np.ones(70, dtype=int), len(parent)).tolist() == self_time.tolist()


@seeded
@given(pairs, pairs)
def test_union_and_subtraction_agree_with_sets(rows, holes):
    whole, cut_out = intervals(rows), intervals(holes)
    left = subtract(union(whole), union(cut_out))
    assert moments(left) == sorted(set(moments(whole)) - set(moments(cut_out)))


def test_a_child_that_outlasts_its_parent_is_clamped_and_adopts_nobody():
    parent, nested = nest(intervals([(0, 10), (0, 3), (5, 6), (10, 10)]))
    assert parent.tolist() == [-1, 0, 0, -1]
    assert nested.end.tolist() == [10, 3, 10, 20]


def test_siblings_that_overlap_by_rounding_stay_siblings():
    parent, nested = nest(intervals([(0, 11), (10, 11), (20, 10)]))
    assert parent.tolist() == [-1, -1, -1]
    assert nested.length.tolist() == [10, 10, 10]
