"""A session's states and guards, with a fake observer and an injected clock."""

import ctypes
import functools
import itertools
import signal
import sys
import threading

import pytest
import torch
from fake_recorder import MS, FakeClock, FakeObserver, Listener

from torchblame.record.hooking import shield
from torchblame.record.memory import failures
from torchblame.record.parts import Part
from torchblame.record.session.session import Session, State
from torchblame.record.settings import Settings
from torchblame.store.reader import read_process


class Preempted(TimeoutError):
    pass


def handler(_number, _frame):
    raise Preempted("from the handler")


class Rig:
    def __init__(self, folder, *parts, **settings):
        self.clock, self.part, self.windows = FakeClock(), Listener(), []
        self.observer = FakeObserver(self.clock, start_cost_ms=7)
        self.session = Session(
            Settings(out=str(folder), run_id="run", **settings),
            on_window=lambda *window: self.windows.append(window),
            make_observer=lambda *_: self.observer,
            make_parts=[lambda _, part=part: part for part in (self.part, *parts)],
            clock=self.clock,
        )

    def run(self, steps):
        for _ in range(steps):
            self.clock.wait(10)
            self.session.end_step()
        return self


@pytest.fixture
def rig(tmp_path):
    rigs = []
    yield lambda *parts, **options: rigs.append(Rig(tmp_path, *parts, **options)) or rigs[-1]
    for made in rigs:
        made.session.close()


def hooks_in_torch():
    return (
        torch.autograd._engine_run_backward,
        torch.set_grad_enabled.__init__,
        torch.inference_mode.__enter__,
        torch.GradScaler.step,
        torch.optim.Optimizer._patch_step_function,
        torch.utils.data.DataLoader._get_iterator,
        vars(torch.nn.Module)["_compiled_call_impl"],
    )


def test_a_session_starts_steps_and_leaves_nothing_behind(rig):
    before = hooks_in_torch()
    made = rig()
    assert made.session.state is State.STARTING
    assert made.run(70).session.state is State.STEPPING
    made.session.finish(None)
    assert (made.session.state, made.observer.closed) == (State.CLOSED, True)
    assert hooks_in_torch() == before
    assert made.part.events[-2:] == ["ended", "undone"]
    assert [(end - start) // MS for start, end, _ in made.windows] == [50, 30]
    process = read_process(made.session.sink.folder)
    assert (process.meta.complete, process.meta.stepped) == (True, True)
    steps = process.tables["steps"].to_pylist()
    # Starting the observer takes 7 ms, which is in no step.
    assert [step["end_ns"] - step["start_ns"] for step in steps] == [10 * MS] * 70


def test_the_interpreters_shutdown_is_in_no_step(rig):
    made = rig()
    made.clock.wait(2)
    made.session.note_script_end()
    made.clock.wait(90)
    made.session.finish(None)
    assert [step.end_ns - step.start_ns for step in made.part.steps] == [2 * MS]


def test_a_parts_fault_stops_the_recording_once_and_never_reaches_the_program(rig, capsys):
    class Faulty(Part):
        def step_ended(self, step):
            return {}[step.number] if step.number == 3 else None

    made = rig(Faulty()).run(10)
    assert (made.session.state, made.observer.on) == (State.STOPPED, False)
    assert len(made.part.steps) == 4
    assert made.part.events[-2:] == ["closed", "stopped"]
    assert capsys.readouterr().err.count("[recorder-failed]") == 1


def test_a_rank_that_is_not_wanted_stops_at_its_first_step_and_leaves_no_folder(rig, tmp_path):
    made = rig(ranks=[1]).run(5)
    assert (made.session.state, len(made.part.steps)) == (State.STOPPED, 1)
    made.session.finish(None)
    assert list(tmp_path.iterdir()) == []


def test_in_a_forked_child_parts_are_told_so(rig):
    made = rig().run(1)
    made.session.close(forked=True)
    assert made.part.events[-1] == "forked"


def test_stop_after_ends_the_program_again_if_it_is_caught(rig):
    made = rig(stop_after=3)
    with pytest.raises(SystemExit) as stop:
        made.run(10)
    assert (stop.value.code, made.session.steps_ended) == (0, 3)
    made.session.begin_step("train")
    with pytest.raises(SystemExit):
        made.run(1)


@pytest.mark.parametrize("step", [0, 6, 20, 65])  # start-up; a window ends; none; one begins
def test_a_handlers_exception_at_any_line_of_a_steps_end_costs_that_step_at_most(rig, step):
    for strike in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _argument, lines=lines, strike=strike):
            ours = frame.f_code.co_filename.startswith(shield._OUR_FOLDER)
            # Python runs no handler between two assignments, only around calls and jumps.
            if ours and event in ("call", "c_return") and next(lines) == strike:
                handler(int(signal.SIGALRM), sys._getframe())

        made = rig().run(step)
        made.clock.wait(10)
        try:
            sys.setprofile(trace)
            made.session.end_step()
        except Preempted:
            pass
        else:
            assert next(lines) <= strike, "the exception was swallowed"
            break
        finally:
            sys.setprofile(None)
        steps = made.run(360 - step).part.steps
        assert made.session.state is State.STEPPING
        assert 360 <= len(steps) <= 361
        assert all(a.number < b.number for a, b in itertools.pairwise(steps))
        assert all(a.end_ns <= b.start_ns for a, b in itertools.pairwise(steps))
        assert [step.number for step in steps if step.recorded][-3:] == [352, 353, 354]
        assert not made.observer.on
        made.session.close()
    assert strike > 10


def caught(action):
    try:
        action()
    except BaseException as error:
        return error


def replaces_itself(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise ValueError("stop")


class Handler:
    def __call__(self, number, frame):
        int("a builtin's error, with a message")


def forgets_its_arguments(number, frame):
    del number, frame
    raise OSError("stop")


@pytest.mark.parametrize(
    "installed",
    [
        handler,
        replaces_itself,
        Handler(),
        functools.partial(handler),
        forgets_its_arguments,
        signal.default_int_handler,
        lambda *_: sys.exit(3),
    ],
)
def test_what_a_signals_handler_raises_is_the_programs(installed):
    former = signal.signal(signal.SIGUSR1, installed)
    try:
        assert shield.from_program(caught(lambda: signal.raise_signal(signal.SIGUSR1)))
    finally:
        signal.signal(signal.SIGUSR1, former)


@pytest.mark.parametrize("kind", [TimeoutError, Preempted])
def test_an_asynchronous_exception_is_the_programs(kind):
    thread, given = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(kind)
    error = caught(lambda: ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, given))
    assert type(error) is kind
    assert shield.from_program(error)


def fails_an_assertion():
    raise AssertionError


@pytest.mark.parametrize(
    "fault",
    [
        lambda: {}[1],
        lambda: None.missing,
        lambda: open("/no/such/file"),  # noqa: SIM115
        lambda: next(iter(())),
        lambda: torch.ones(2) @ torch.ones(3),
        fails_an_assertion,
    ],
)
def test_a_fault_is_ours(fault):
    assert not shield.from_program(caught(fault))


def test_an_exception_put_off_by_a_callback_arrives_as_the_same_object():
    error, returned = Preempted("later"), []

    def callback():
        shield.raise_later(error)

    def program():
        returned.extend(map(lambda _: callback(), [0]))  # noqa: C417
        for _ in range(3):
            pass

    assert caught(program) is error


def test_an_error_is_described_without_running_its_code():
    class Loud(RuntimeError):
        def __str__(self):
            pytest.fail("the program's code ran")

        __repr__ = __str__

    assert failures.describe(Loud("first\nsecond", Loud())).endswith("Loud: first")
    assert failures.describe(KeyError("key")) == "KeyError: 'key'"
    assert failures.describe(KeyboardInterrupt()) == "KeyboardInterrupt"
    assert not failures.is_out_of_memory(Loud("the loader ran out of memory"))
    assert failures.is_out_of_memory(caught(lambda: torch.empty(2**60, dtype=torch.uint8)))
