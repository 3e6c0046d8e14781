"""How the program is ending, as seen from an exit handler."""

import contextlib
import sys


def ending_error() -> BaseException | None:
    # In an interactive session, the last exception is just some earlier command's.
    unhandled = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return sys.exception() or unhandled


def keep_exit_status() -> None:
    """Call it last. After an unhandled Ctrl-C, Python means to die of SIGINT.

    It forgets that at any `exec` of a string, such as importing a dataclass makes, and exits with
    1. An `exec` that ends in KeyboardInterrupt reminds it.
    """
    if type(ending_error()) is KeyboardInterrupt and not sys.exception():
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
