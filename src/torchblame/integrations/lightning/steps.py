"""Reads the edges of steps from the names of Lightning's actions."""

import threading
from typing import Any

from torchblame.api import Stage, profile

# A step begins with its fetch, unless the step itself fetches (`dataloader_iter`).
_BEGINNINGS: dict[str, Stage] = {
    "train_dataloader_next": "train",
    "on_train_batch_start": "train",
    "val_next": "validate",
    "on_validation_batch_start": "validate",
    "test_next": "test",
    "on_test_batch_start": "test",
    "predict_next": "predict",
    "on_predict_batch_start": "predict",
}
_EVALUATION_BATCH_ENDS = {"on_validation_batch_end", "on_test_batch_end", "on_predict_batch_end"}
_LOOP_ENDS = {
    "on_validation_epoch_end",
    "on_test_epoch_end",
    "on_predict_epoch_end",
    "on_validation_model_zero_grad",
}


class StepMarker:
    def __init__(self, profiler: profile, trainer: Any) -> None:
        self.stages: set[str] = set()  # those with steps
        self._profiler = profiler
        self.trainer = trainer
        self._thread = threading.get_ident()
        self._stage: Stage | None = None
        self._optimized = False  # the open step has only its end-of-batch hooks to go

    def action_started(self, hook: str) -> None:
        if threading.get_ident() != self._thread:
            return
        if stage := _BEGINNINGS.get(hook):
            if stage != self._stage and not self.trainer.sanity_checking:
                self._begin(stage)
        elif hook == "run_training_epoch":  # which may start the loader's workers
            self._begin("train")
        elif hook in _LOOP_ENDS:
            self._begin(None)
        elif hook == "save_checkpoint" and self._optimized:
            self._end_step()
            self._begin(None)

    def action_stopped(self, action: str, hook: str) -> None:
        if threading.get_ident() != self._thread:
            return
        if hook == "run_training_batch":
            automatic = self.trainer.lightning_module.automatic_optimization
            self._optimized = not (automatic and self.trainer.fit_loop._should_accumulate())
        elif hook == "run_training_epoch":
            self._begin(None)
        # The module's hook comes after the callbacks'.
        elif action.startswith("[LightningModule]") and (
            hook in _EVALUATION_BATCH_ENDS or (hook == "on_train_batch_end" and self._optimized)
        ):
            self._end_step()

    def _begin(self, stage: Stage | None) -> None:
        self._stage, self._optimized = stage, False
        self._profiler.begin_step(stage)

    def _end_step(self) -> None:
        self._optimized = False
        if self._stage:
            self.stages.add(self._stage)
            self._profiler.step()
