"""Starts confined runs, each with fresh scratch space, from the side of `try`."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torchblame.errors import TorchblameError
from torchblame.trial.confine.order import Order, remove_tree

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# A server's address, or a run on it to carry on.
_TRACKERS_UNSET = ("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "WANDB_RUN_ID", "WANDB_SERVICE")
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",  # take a cached model at once, without retrying the hub
    "HF_DATASETS_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_LOG_TAIL_BYTES = 1 << 14


class Confined:
    """One run. `folder` is real on both sides, and lasts until the sandbox is closed."""

    def __init__(self, folder: Path, keeper: subprocess.Popen[bytes], free_bytes: int) -> None:
        self.folder = folder
        self._keeper = keeper
        self._free_bytes = free_bytes

    def wait(self, seconds: float) -> int | None:
        """The exit status, once it and all that it started have ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._keeper.wait(seconds)
        return None

    def fills_the_disk(self) -> bool:
        """A real run may need that disk for its next checkpoint."""
        return shutil.disk_usage(self.folder).free < self._free_bytes / 2

    def output(self) -> str:
        """The end of what it has printed."""
        with open(self.folder / "log", "rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
            return log.read().decode(errors="replace")


class Sandbox:
    def __init__(self, confined: bool = True, network: bool = False) -> None:
        if os.name != "posix" or (confined and sys.platform != "linux"):
            raise _cannot_confine("only Linux has the namespaces that it takes")
        self.confined, self.network = confined, network or not confined
        self._workspace = Path(tempfile.mkdtemp(prefix="torchblame-try-")).resolve()
        self._shared = self._workspace / "shared"
        self._shared.mkdir()
        self._numbers = itertools.count()

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *_: object) -> None:
        remove_tree(str(self._workspace))

    def new_folder(self) -> Path:
        (folder := self._shared / str(next(self._numbers))).mkdir()
        return folder

    @contextlib.contextmanager
    def run(
        self, command: Sequence[str], folder: Path, environment: Mapping[str, str]
    ) -> Iterator[Confined]:
        """On leaving, every process of the run has been killed and has gone."""
        refusal = folder / "refusal"
        order = Order(
            command=list(command),
            environment=self._environment() | dict(environment),
            parent=os.getpid(),
            workspace=str(self._workspace),
            scratch=str(self._workspace / f"scratch-{folder.name}"),
            shared=str(self._shared),
            refusal=str(refusal),
            paths=_paths_in([*command, *os.environ.values()]),
            confined=self.confined,
            network=self.network,
        )
        free_bytes = shutil.disk_usage(folder).free
        with open(folder / "log", "ab") as log:
            keeper = subprocess.Popen(
                # -P: a file of the user's in the working directory must not stand in for a library.
                [sys.executable, "-P", "-m", "torchblame.trial.confine.keeper"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        assert keeper.stdin
        try:
            keeper.stdin.write(json.dumps(order._asdict()).encode() + b"\n")
            keeper.stdin.flush()
            yield Confined(folder, keeper, free_bytes)
        finally:
            keeper.stdin.close()
            keeper.wait()
        if refusal.exists():
            raise _cannot_confine(refusal.read_text())

    def _environment(self) -> dict[str, str]:
        environment = {k: v for k, v in os.environ.items() if k not in _TRACKERS_UNSET}
        environment |= _TRACKERS_OFF
        if not self.network:
            environment |= _OFFLINE
            if "MASTER_ADDR" in environment:
                environment["MASTER_ADDR"] = "127.0.0.1"
        # Scratch space is fresh each time, and no run should compile what an earlier one has.
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(self._shared / "inductor")
        environment["TRITON_CACHE_DIR"] = str(self._shared / "triton")
        return environment


def _paths_in(words: list[str]) -> list[str]:
    parts = {part for word in words for part in (word, word.partition("=")[2])}
    return sorted(
        os.path.abspath(part)
        for part in parts
        if os.pathsep not in part and (part.startswith(("/", "../")) or os.path.exists(part))
    )


def _cannot_confine(reason: str) -> TorchblameError:
    return TorchblameError(
        "cannot-confine",
        f"a trial can't be kept from your files and the network here ({reason}), so none was run. "
        "It takes Linux 5.12 with user namespaces, which containers often forbid. If the program "
        "may overwrite and upload what it likes, pass --unconfined.",
    )
