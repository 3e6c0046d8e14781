"""Tells the program's exceptions from our faults.

Python runs a signal's handler, and raises an asynchronous exception, in whatever code is running,
which may be ours. Such an exception must reach the program; a fault of ours must not. So on the
program's threads every `except` that swallows begins with `pass_on(error)`, even a narrow one:
an alarm's handler may raise `TimeoutError`, which is an `OSError`.
"""

import ctypes
import dis
import importlib
import inspect
import itertools
import os
import signal
import threading
from types import FrameType, TracebackType

_OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_SIGNALS = signal.valid_signals()
_handler_of = importlib.import_module("_signal").getsignal  # `signal`'s is 20 times slower
_RAISE = dis.opmap["RAISE_VARARGS"]
# The C code that we call raises classes from these, and these without a message.
_C_LIBRARIES = ("builtins", "torch", "pyarrow", "json", "struct", "ctypes", "torchblame")
_WORDLESS = (MemoryError, StopIteration, StopAsyncIteration)


def from_program(error: BaseException) -> bool:
    """Whether an exception that was caught in our code was meant for the program."""
    if not isinstance(error, Exception):  # KeyboardInterrupt, SystemExit and their like
        return True
    entry = error.__traceback__
    while entry:
        if _is_signal_handler(entry.tb_frame):
            return True
        if not entry.tb_next:
            return _came_from_nowhere(error, entry)
        entry = entry.tb_next
    return False


def pass_on(error: BaseException) -> None:
    """Raises `error` again if it is the program's."""
    if from_program(error):
        raise error


class suppress:
    """`contextlib.suppress`, except for the program's exceptions."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        return isinstance(error, self._kinds) and not from_program(error)


def raise_later(error: BaseException) -> None:
    """For callbacks that cannot raise: `error` is raised in the next Python code on this thread.

    Make it the callback's last statement, outside any loop or `with`.
    """
    # The interpreter takes only a class, and calls it to get the exception.
    carrier = type("Carrier", (BaseException,), {"__new__": lambda *_: error})
    thread, kind = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(carrier)
    # Through an iterator, since the interpreter looks for such an exception after each call.
    (_,) = map(ctypes.pythonapi.PyThreadState_SetAsyncExc, [thread], [kind])


def _is_signal_handler(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_filename.startswith(_OUR_FOLDER):
        return False
    for number in _SIGNALS:
        handler = _handler_of(number)
        if inspect.ismethod(handler):
            handler = handler.__func__
        if inspect.isfunction(handler) and handler.__code__ is code:
            return True
    # One that is no plain function, or has replaced itself, is known by what it was given: a
    # signal's number, and the frame that it interrupted.
    variables = frame.f_locals
    given: list[object] = []
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1]:
        value = variables.get(name)
        given += value if type(value) is tuple else [value]
    return any(
        type(number) is int and interrupted is frame.f_back is not None
        for number, interrupted in itertools.pairwise(given)
    )


def _came_from_nowhere(error: Exception, last: TracebackType) -> bool:
    """An asynchronous exception: no statement raised it, and it isn't what C code raises."""
    if last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE:
        return False
    if type(error).__module__.lstrip("_").partition(".")[0] not in _C_LIBRARIES:
        return True
    return not error.args and type(error) not in _WORDLESS
