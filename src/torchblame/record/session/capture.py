"""Requests to record now. They are files in the recording, so they reach every host and need no
port."""

import json
import math
import os
from pathlib import Path

from torchblame.record.hooking.shield import pass_on, suppress
from torchblame.store.layout import unique_name

_REQUEST_FILE = "capture.json"
POLL_NS = 250_000_000


def request_capture(recording: Path, steps: int) -> None:
    name = unique_name()
    draft = recording / f".capture-{name}.draft"
    draft.write_text(json.dumps({"id": name, "steps": steps}))
    os.replace(draft, recording / _REQUEST_FILE)


class CaptureWatch:
    def __init__(self, recording: str) -> None:
        self._recording = Path(recording)
        self._path = bytes(self._recording / _REQUEST_FILE)
        self._answered = self._read()  # one left by an earlier job is not for us

    def has_request(self) -> bool:
        """Looked at between steps, so it must be cheap while nobody has ever asked."""
        return os.access(self._path, os.F_OK)

    def answer(self, next_step: int, steps_per_poll: int, several_ranks: bool) -> range | None:
        """The steps to record, if the request is a new one."""
        request = self._read()
        if request is None or request == self._answered:
            return None
        self._answered = request
        name, count = request
        if several_ranks:
            next_step = self._agree(name, next_step + math.ceil(2.5 * steps_per_poll) + 1)
        return range(next_step, next_step + count)

    def _agree(self, name: str, proposal: int) -> int:
        """The first rank to see a request names a step that the others have yet to reach."""
        agreed = self._recording / f".capture-{name}"
        draft = self._recording / f".capture-{unique_name()}.draft"
        with suppress(OSError, ValueError):
            draft.write_text(str(proposal))
            with suppress(FileExistsError):
                os.link(draft, agreed)
            proposal = int(agreed.read_text())
        draft.unlink(missing_ok=True)
        return proposal

    def _read(self) -> tuple[str, int] | None:
        try:
            with open(self._path, "rb") as file:
                request = json.load(file)
            return os.path.basename(request["id"]), int(request["steps"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            pass_on(error)
            return None
