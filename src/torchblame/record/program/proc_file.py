"""A file of Linux's /proc that is read after every step, and so is kept open."""

import os

from torchblame.record.hooking.shield import pass_on, suppress


class ProcFile:
    def __init__(self, path: str) -> None:
        self._descriptor = -1
        with suppress(OSError):
            self._descriptor = os.open(path, os.O_RDONLY)

    def first_two(self) -> tuple[int, int] | None:
        """The numbers that it begins with. None where there is no such file."""
        if self._descriptor >= 0:
            try:
                first, second, _ = os.pread(self._descriptor, 64, 0).split(None, 2)
                return int(first), int(second)
            except (OSError, ValueError) as error:
                pass_on(error)
                self._descriptor = -1  # the program has closed it, so the number is no longer ours
        return None

    def first_three(self) -> tuple[int, int, int] | None:
        if self._descriptor >= 0:
            try:
                first, second, third, _ = os.pread(self._descriptor, 96, 0).split(None, 3)
                return int(first), int(second), int(third)
            except (OSError, ValueError) as error:
                pass_on(error)
                self._descriptor = -1
        return None

    def close(self) -> None:
        if self._descriptor >= 0:
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = -1
