"""What the adapters share: starting a profiler in the middle of someone's training."""

from torchblame.api import profile
from torchblame.errors import TorchblameError, say


def start_or_warn(profiler: profile, same_run: bool) -> None:
    """No step is open afterwards. If it cannot start, the profiler ignores all further calls."""
    try:
        profiler.start(same_run=same_run)
    except TorchblameError as error:
        say(f"warning [{error.id}]: not recording: {error.message} Training goes on.")
    else:
        profiler.begin_step(None)
