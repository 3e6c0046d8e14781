"""`BlameCallback` and `runner.train(profiler=…)` for Catalyst."""

import os
from typing import Any

import torch.profiler
from catalyst.core import Callback, CallbackOrder

from torchblame.api import Stage, profile
from torchblame.integrations.starting import start_or_warn

__all__ = ["BlameCallback", "ProfilerMixin"]

# Loss, backward and the optimizer are themselves `on_batch_end` callbacks.
_AFTER_THE_OTHERS = CallbackOrder.external + 1


class BlameCallback(Callback):  # type: ignore[misc]
    """Records each kind of loader as its own stage. Takes `torchblame.profile`'s arguments."""

    def __init__(self, out: str | os.PathLike[str] | None = None, **options: Any) -> None:
        super().__init__(order=_AFTER_THE_OTHERS)
        self.profiler = profile(out, **options)
        self._accumulators: list[Any] = []
        self._has_trained = False

    def on_experiment_start(self, runner: Any) -> None:
        callbacks = (vars(one).get("callback", one) for one in runner.callbacks.values())
        self._accumulators = [one for one in callbacks if "_accumulation_counter" in vars(one)]
        trains = any(name.startswith("train") for name in runner.loaders)
        start_or_warn(self.profiler, same_run=not (trains and self._has_trained))
        self._has_trained |= trains

    def on_loader_start(self, runner: Any) -> None:
        # The fetch comes before `on_batch_start`, so a step begins where the last one ended.
        evaluation: Stage = "validate" if runner.is_valid_loader else "predict"
        self.profiler.begin_step("train" if runner.is_train_loader else evaluation)

    def on_batch_end(self, runner: Any) -> None:
        waiting = [one._accumulation_counter % one.accumulation_steps for one in self._accumulators]
        if not (runner.is_train_loader and waiting and all(waiting)):
            self.profiler.step()

    def on_loader_end(self, runner: Any) -> None:
        self.profiler.begin_step(None)

    def on_experiment_end(self, runner: Any) -> None:
        self.profiler.stop()

    def on_exception(self, runner: Any) -> None:
        self.close(runner.exception)

    def close(self, error: BaseException | None) -> None:
        self.profiler.stop(error)


class _TorchProfilerCallback(Callback):  # type: ignore[misc]
    def __init__(self, profiler: torch.profiler.profile) -> None:
        super().__init__(order=_AFTER_THE_OTHERS)
        self.profiler = profiler
        self._running = False

    def on_loader_start(self, runner: Any) -> None:
        if not self._running:
            self.profiler.__enter__()
            self._running = True

    def on_batch_end(self, runner: Any) -> None:
        self.profiler.step()

    def on_experiment_end(self, runner: Any) -> None:
        self.close(None)

    def close(self, error: BaseException | None) -> None:
        if self._running:
            self._running = False
            self.profiler.__exit__(None, None, None)


class ProfilerMixin:
    """Put it first among a runner's bases: `class Runner(ProfilerMixin, dl.SupervisedRunner)`."""

    profiler: profile | torch.profiler.profile | None = None  # that of the latest profiled run
    _profiler_callback: BlameCallback | _TorchProfilerCallback | None = None

    def train(
        self, *, profiler: bool | profile | torch.profiler.profile | None = None, **arguments: Any
    ) -> None:
        """`profiler` is True, a `torchblame.profile` or a `torch.profiler.profile`, not started."""
        callback = self._profiler_callback = _callback_for(profiler, arguments.get("logdir"))
        if callback:
            self.profiler = callback.profiler
        try:
            super().train(**arguments)  # type: ignore[misc]
        except BaseException as error:
            if callback:
                callback.close(error)
            raise
        finally:
            self._profiler_callback = None

    def _setup_callbacks(self) -> None:
        # Not `get_callbacks`, which a runner may override without calling this class's.
        super()._setup_callbacks()  # type: ignore[misc]
        if self._profiler_callback:
            self.callbacks["_profiler"] = self._profiler_callback  # type: ignore[attr-defined]


def _callback_for(
    profiler: object, logdir: str | None
) -> BlameCallback | _TorchProfilerCallback | None:
    if profiler is None or profiler is False:
        return None
    if profiler is True:
        return BlameCallback(os.path.join(logdir, "torchblame") if logdir else None)
    if isinstance(profiler, profile):
        if profiler.running:
            raise ValueError("profiler is already started. Pass it unstarted: train() starts it.")
        callback = BlameCallback()
        callback.profiler = profiler
        return callback
    if isinstance(profiler, torch.profiler.profile):
        if profiler.profiler is not None or profiler.step_rec_fn is not None or profiler.step_num:
            raise ValueError(
                "profiler is already started, or used. Pass a new one: train() starts it."
            )
        return _TorchProfilerCallback(profiler)
    raise TypeError(
        f"profiler must be True, a torchblame.profile or a torch.profiler.profile, not {profiler!r}"
    )
