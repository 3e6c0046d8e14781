"""`Trainer(callbacks=[BlameCallback()])` for Hugging Face Transformers."""

import os
import sys
import traceback
from typing import Any

from transformers import TrainerCallback, TrainerControl

from torchblame.api import Stage, profile, warning_only
from torchblame.integrations.headline import headline_figures
from torchblame.integrations.starting import start_or_warn

__all__ = ["BlameCallback"]

# The Trainer tells no callback of an exception, so a notebook's last profiler may still be running.
_latest: profile | None = None


class BlameCallback(TrainerCallback):
    """Records `train()`, `evaluate()` and `predict()`. Takes `torchblame.profile`'s arguments.

    With `log`, the headline figures go to the Trainer's loggers when training ends.

    The Trainer fetches batches before its first hook of a step, so each step is begun by the last
    hook before the fetch, and begun again if something else turns out to have come first.
    """

    def __init__(
        self, out: str | os.PathLike[str] | None = None, *, log: bool = False, **options: Any
    ) -> None:
        self._logs = log
        self.profiler = profile(out, **options)
        self._active = False
        self._training = False
        self._has_trained = False
        self._in_epoch = False
        self._stage: Stage | None = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start(training=True)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._in_epoch = True
        self._begin("train")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._stage != "train":
            self._begin("train")

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        # Not in `on_step_end`, where a callback before this one may evaluate.
        self.profiler.step()

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        if control.should_evaluate:
            self._begin("validate")

    def on_epoch_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        self._in_epoch = False
        self._begin("validate" if control.should_evaluate else None)

    def on_log(self, args: Any, state: Any, control: TrainerControl, **given: Any) -> None:
        if self._stage == "validate":  # the training log comes before the evaluation
            self._begin("validate")
        # Training's last log: by `on_train_end`, the loggers before this callback have closed.
        if self._logs and state.is_world_process_zero and "train_runtime" in given["logs"]:
            with warning_only("log-failed", "the figures were not logged"):
                figures = headline_figures(self.profiler, "train")
                state.log_history[-1].update(figures)
                _callback_handler().on_log(args, state, control, figures)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._stage in ("validate", "predict"):
            self.profiler.step()
            return
        # No hook announced this loop, so the start of its first batch is unknown.
        if not self._active:
            self._start(training=False)
        self._begin("predict" if _inside_predict() else "validate")

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if self._training:
            self._resume()
        else:
            self._stop()

    on_predict = on_evaluate

    def on_save(self, *_: Any, **__: Any) -> None:
        self._resume()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._stop()

    def _start(self, training: bool) -> None:
        global _latest
        if _latest:
            _latest.stop()
        _latest = self.profiler
        self._active, self._training, self._in_epoch, self._stage = True, training, False, None
        start_or_warn(self.profiler, same_run=not (training and self._has_trained))
        self._has_trained |= training

    def _stop(self) -> None:
        self._begin(None)
        self._active = self._training = False
        self.profiler.stop()

    def _resume(self) -> None:
        self._begin("train" if self._in_epoch else None)

    def _begin(self, stage: Stage | None) -> None:
        self._stage = stage
        self.profiler.begin_step(stage)


def _callback_handler() -> Any:
    """The one that is calling us. A callback is given no way to log."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(f for f in frames if f.f_code.co_qualname == "CallbackHandler.call_event")
    return caller.f_locals["self"]


def _inside_predict() -> bool:
    """`evaluate()` and `predict()` call the same hooks until they end."""
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe()))
    entries = ("Trainer.evaluate", "Trainer.predict")
    return next((name for name in callers if name in entries), None) == "Trainer.predict"
