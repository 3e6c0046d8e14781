"""One fix's trial, with runs that are made up."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from torchblame.trial.brief import Window
from torchblame.trial.fixes import Proposal
from torchblame.trial.pairs import Pairs
from torchblame.trial.results import Trials
from torchblame.trial.runs import Run
from torchblame.trial.terminal import sections


def decide(ending="enough", losses=(1.0,), applied=True):
    """The arguments are those of the runs with the fix, which take half as long."""
    order = []

    def run(brief, *_):
        order.append(fixed := bool(brief.fix))
        made = Run(Path())
        timed = {"kind": "timed", "ns": 1e8 if fixed else 2e8, "losses": losses if fixed else [1.0]}
        made.processes = {2: [timed, *[{"kind": "applied"}] * applied]}
        made.all = made.in_any_process
        if fixed:
            made.ending, made.last_words = ending, "no step in 30 s"
        return made

    survey = SimpleNamespace(loop={"rank": 0}, epochs_in=lambda _: 0)
    arguments = (
        "threads",
        Proposal("1 thread", []),
        Window("train", 5, 25),
        60,
        30,
        lambda _: None,
    )
    return Pairs(SimpleNamespace(run=run), survey, *arguments).decide(), order


def test_pairs_go_on_until_the_interval_decides():
    trial, _ = decide()
    assert [str(line) for line in sections(Trials([trial]), 80)[0]] == [
        "threads  faster  −50.0%, 99% interval −50.0% to −50.0%",
        "  10.0 ms a step without it, 5.00 ms with 1 thread",
        "  4 pairs of runs, each timed over 20 train steps",
        "  Losses: identical",
    ]


def test_either_run_may_come_first():
    pairs = {tuple(decide()[1][:2]) for _ in range(60)}
    assert pairs == {(False, True), (True, False)}


@pytest.mark.parametrize(
    ("runs", "status"),
    [
        ({"ending": "hung"}, "hung"),
        ({"ending": "exited"}, "crashed"),
        ({"losses": [math.nan]}, "breaks-training"),
        ({"applied": False}, "not-applicable"),
    ],
)
def test_a_trial_that_goes_wrong_claims_no_gain(runs, status):
    trial, _ = decide(**runs)
    assert (trial.status, trial.verdict, trial.change) == (status, "unclear", None)
