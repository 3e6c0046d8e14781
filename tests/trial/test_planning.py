"""What is timed, which fixes apply and what counts as the same data, on literal events."""

import pytest

from torchblame.record.program.cores import usable_cores
from torchblame.trial.fixes import FIXES, FIXES_FOR_FINDING
from torchblame.trial.same_data import data_change
from torchblame.trial.survey import Survey

SITE = ["/train.py", 3, 3, 20, None]


def survey(steps=200, epoch=1000, cores=4, ranks=1, late=0, extra=(), framework=None, **loader):
    """Steps of 10 ms. `extra` are events, each with the step after which it comes."""
    loader = {"site": SITE, "dataset": "D", "size": 9, "num_workers": 0} | loader
    events = [
        {"kind": "loop", "stage": "train", "rank": 0, "framework": framework, "stack": [SITE]},
        {"kind": "settings", "threads": 8, "threads_site": None, "on_gpu": False},
    ]
    for step in range(steps):
        if step % epoch == 0:
            events.append({"kind": "epoch", "persistent_workers": False, "pin_memory": False})
            events[-1] |= loader
        events += [event for after, event in extra if after == step]
        ns = max(step, late) * 10**7
        events.append({"kind": "step", "stage": "train", "ns": ns, "late": 0 < step <= late})
    return Survey(events, ranks, cores)


def test_a_window_leaves_out_the_warm_up():
    assert survey().window(None, 0.495) == ("train", 5, 55)
    assert survey(cores=8).window("epoch", 0.1, workers=8) == ("train", 17, 85)
    assert survey(steps=7).window(None, 2) == ("train", 2, 7)
    assert survey(late=99).window(None, 0.495) == ("train", 100, 150)


def test_a_window_holds_whole_epochs():
    assert survey(epoch=30).window(None, 0.7).steps == 60
    assert survey(epoch=150).window("epoch", 0.1).steps == 150
    assert survey(epoch=150).window(None, 0.1).steps == 20


def test_a_validation_loaders_first_start_is_left_out():
    validation = {"kind": "epoch", "site": SITE, "dataset": "D", "size": 2, "num_workers": 1}
    seen = survey(epoch=50, extra=[(step, validation) for step in (50, 100, 150)])
    assert seen.window("epoch", 0.1) == ("train", 55, 105)


def test_the_survey_waits_for_what_a_fix_changes():
    collections = [(step, {"kind": "collection"}) for step in (40, 80, 120, 160)]
    assert survey().is_enough([], 1, 30)
    assert not survey().is_enough(["epoch"], 1, 30)
    assert survey().is_enough(["epoch"], 1, 1.5)
    assert survey(epoch=150).is_enough(["epoch"], 1, 30)
    assert not survey(extra=collections[:3]).is_enough(["collection"], 1, 30)
    assert survey(extra=collections).window("collection", 0.1) == ("train", 5, 161)


@pytest.mark.parametrize(
    ("cores", "ranks", "present", "count"),
    [(2, 1, 0, 2), (8, 4, 0, 2), (64, 1, 0, 8), (12, 1, 8, 12)],
)
def test_never_more_workers_than_cores(cores, ranks, present, count):
    seen = survey(cores=cores, ranks=ranks, num_workers=present)
    assert FIXES["workers"].propose(seen).value == count


@pytest.mark.parametrize(
    ("fix", "seen", "status"),
    [
        ("workers", {"num_workers": 4}, "already"),
        ("persistent-workers", {"epoch": 50}, "not-applicable"),
        ("persistent-workers", {"num_workers": 1}, "not-applicable"),
        ("persistent-workers", {"num_workers": 1, "persistent_workers": True}, "already"),
        ("pinned-memory", {}, "not-applicable"),
        ("fused-optimizer", {}, "not-applicable"),
        ("threads", {"cores": 8}, "already"),
    ],
)
def test_a_needless_fix_is_said_to_be(fix, seen, status):
    assert FIXES[fix].propose(survey(**seen)).status == status


def test_transformers_is_given_its_own_setting():
    seen = survey(framework="transformers", site=[*SITE[:4], "transformers"])
    [change] = FIXES["workers"].propose(seen).changes
    assert change.write().text == "Pass `dataloader_num_workers=4` to TrainingArguments."
    assert not change.write().edits


def test_findings_name_fixes_that_exist():
    assert {name for names in FIXES_FOR_FINDING.values() for name in names} == set(FIXES)


def test_a_quota_limits_the_cores(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job/task\n")
    (tmp_path / "sys/fs/cgroup/job/task").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/job/task/cpu.max").write_text("max 100000\n")
    (tmp_path / "sys/fs/cgroup/job/cpu.max").write_text("150000 100000\n")
    assert usable_cores(tmp_path) == 1


def batches(epochs, stream, workers):
    """A letter is a batch, a full stop an epoch's end."""
    common = {"dataset": "D", "stream": stream, "workers": workers}
    return [
        common | {"epoch": number, "digest": None if letter == "." else letter}
        for number, epoch in enumerate(epochs.split())
        for letter in epoch
    ]


@pytest.mark.parametrize(
    ("before", "after", "stream", "workers", "words"),
    [
        ("abcd. ef", "abcd. efg", False, 0, None),
        ("abcd. ef", "abcd. ab", False, 2, "after the first epoch"),
        ("abcd", "axcy", False, 0, "in workers"),
        ("abcdef", "aabbcc", True, 0, "repeats the samples"),
        ("aabbccddeeff", "aaabbbcccddd", True, 1, "repeats the samples"),
        ("abc.", "uvwxyz.", True, 0, "repeats the samples"),
        ("abcdef.", "uvwxyzt.", True, 0, None),
        ("abcdef.", "ab.", True, 0, "fewer samples"),
    ],
)
def test_what_counts_as_other_data(before, after, stream, workers, words):
    change = data_change(batches(before, stream, workers), batches(after, stream, 2))
    assert words in change if words else change is None
