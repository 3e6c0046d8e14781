"""Steps and phases at places in the program: those that the user names, and `get_batch`."""

import pytest
from harness import line_of

from torchblame.record.steps.places import checked_phase, checked_step_at

pytestmark = pytest.mark.preloaded("portable")

PROGRAM = """
import time, torch
weight = torch.ones(64, 64, requires_grad=True)

def get_batch():
    time.sleep(0.01)
    return torch.ones(8, 64)

def stream():
    while True:
        time.sleep(0.01)
        yield 1

def log_batch():
    time.sleep(0.01)

def fetch_batch_and_train():
    (get_batch() @ weight).sum().backward()
    time.sleep(0.01)

class Updater:
    def apply(self):
        time.sleep(0.03)
        weight.data -= sum(  # update
            weight.grad for _ in range(2)  # named
        )

try:
    for _ in stream():
        fetch_batch_and_train()
        log_batch()
        Updater().apply()
        print("pass")
finally:
    print("cleaned up")
"""


@pytest.fixture(scope="module")
def report(record_once):
    flags = ["--step-at", f"train.py:{line_of(PROGRAM, 'named')}", "--stop-after", "9"]
    return record_once(PROGRAM, *flags, "--phase", "optimizer=train.py:Updater.apply")


def test_a_step_ends_after_the_named_statement_and_the_program_after_the_last(report):
    steps = report["steps"]
    assert (steps["seen"], steps["recorded"], steps["found_by"]) == (9, 5, "line")
    assert report.line("update")["ops"] >= 3 * 5
    assert report.process.stdout == "pass\n" * 8 + "cleaned up\n"
    assert report["complete"]


def test_own_batches_are_the_data_phase_and_a_named_function_has_its_phase(report):
    def share(phase):
        return report.named("phases", phase)["total_ms"] / report["steps"]["recorded_ms"]

    assert share("data") == pytest.approx(2 / 7, abs=0.08)
    assert share("optimizer") == pytest.approx(3 / 7, abs=0.08)
    assert share("other") == pytest.approx(2 / 7, abs=0.08)


@pytest.mark.parametrize(
    ("check", "text", "cause"),
    [
        (checked_step_at, "train.py", "is not FILE:LINE"),
        (checked_step_at, "train.py:4", "no statement on line 4"),
        (checked_step_at, "other.py:2", "cannot read other.py"),
        (checked_phase, "train.py:get_batch", "is not NAME=FILE:FUNCTION"),
        (checked_phase, "loading=train.py:get_batch", "is not one of data"),
        (checked_phase, "data=train.py:batch", "defines no function 'batch'"),
    ],
)
def test_a_place_that_is_not_there_is_refused(project, monkeypatch, check, text, cause):
    project.write(PROGRAM)
    monkeypatch.chdir(project.folder)
    with pytest.raises(ValueError, match=cause):
        check(text)
