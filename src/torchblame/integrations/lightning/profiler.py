"""The profiler that Lightning calls."""

import contextlib
import importlib
import importlib.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.profiler import ProfilerActivity

import torchblame
from torchblame.api import mode_for_reports, warning_only
from torchblame.integrations.headline import headline_figures
from torchblame.integrations.lightning.report import ReportStyle
from torchblame.integrations.lightning.steps import StepMarker
from torchblame.integrations.starting import start_or_warn


def _lightning() -> Any:
    """The package that the program uses. Either one's Trainer takes the other's classes."""
    for name in ("lightning.pytorch", "pytorch_lightning"):
        if name in sys.modules:
            return sys.modules[name]
    unified = importlib.util.find_spec("lightning")
    return importlib.import_module("lightning.pytorch" if unified else "pytorch_lightning")


if TYPE_CHECKING:
    from lightning.pytorch.profilers import Profiler
else:
    Profiler = _lightning().profilers.Profiler

# torch.profiler's names for `torchblame.profile`'s switches.
_SWITCHES = {
    "with_stack": "stacks",
    "profile_memory": "memory",
    "record_shapes": "shapes",
    "with_flops": "shapes",
}
_PASSED_ON = ("schedule", "on_trace_ready", "recorder")
# For each of the Trainer's functions, with the stage that it is run for.
_LAST_HOOKS = {
    "fit": ("on_train_end", "train"),
    "validate": ("on_validation_end", "validate"),
    "test": ("on_test_end", "test"),
    "predict": ("on_predict_end", "predict"),
}
_LIVE = (
    "_marker",
    "_last_trainer",
    "_lightning_module",
    "_listener",
    "_handled",
    "_output_file",
    "_write_stream",
)


class BlameProfiler(Profiler):
    """Takes the place, and the arguments, of `PyTorchProfiler`.

    `record_functions` names the actions that become regions; by default, all do. With `log`, the
    headline figures go to the Trainer's loggers at the end of each stage.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        group_by_input_shapes: bool = False,
        emit_nvtx: bool = False,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = None,
        record_module_names: bool = True,
        table_kwargs: Mapping[str, Any] | None = None,
        record_functions: Collection[str] | None = None,
        *,
        log: bool = False,
        **profiler_kwargs: Any,
    ) -> None:
        super().__init__(dirpath=dirpath, filename=filename)
        if isinstance(record_functions, str):
            raise TypeError(
                f"record_functions must be a set of names, as in {{{record_functions!r}}}"
            )
        if not isinstance(dirpath, str | os.PathLike | None) or os.path.isfile(dirpath or ""):
            raise ValueError(f"dirpath must be a folder's path, not {dirpath!r}")
        options = _profile_options(profiler_kwargs)
        if group_by_input_shapes:
            options["shapes"] = True
        self.profiler = torchblame.profile(_local(dirpath), emit_nvtx=emit_nvtx, **options)
        self._style = ReportStyle(
            row_limit, sort_by_key, group_by_input_shapes, record_module_names, table_kwargs or {}
        )
        self._exports = export_to_chrome and not profiler_kwargs.get("on_trace_ready")
        self._record_functions = None if record_functions is None else frozenset(record_functions)
        self._lightning_module: Any = None  # the Trainer sets it before `setup`
        self._marker: StepMarker | None = None  # set while a stage runs
        self._last_trainer: weakref.ref[Any] | None = None
        self._listener: Any = None
        self._handled: BaseException | None = None
        self._spans: dict[tuple[int, str], list[Any]] = {}
        self._stages: list[str] = []
        self._unexported = False
        self._logs = log

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        self._finish(None)
        if not self.dirpath and log_dir and _local(log_dir):
            self.profiler.out = Path(log_dir)
        super().setup(stage, local_rank, log_dir)
        trainer = self._lightning_module.trainer
        # An exception reaches a profiler only as the action of some callback's `on_exception`.
        if not trainer.callbacks:
            self._listener = _lightning().Callback()
            trainer.callbacks.append(self._listener)
        self._handled = sys.exception()  # `fit` may be a retry, called in an `except` block
        same_trainer = self._last_trainer is None or self._last_trainer() is trainer
        self._last_trainer = weakref.ref(trainer)
        start_or_warn(self.profiler, same_run=same_trainer)
        self._marker = StepMarker(self.profiler, trainer)

    def start(self, action_name: str) -> None:
        if not (marker := self._marker):
            return
        hook = action_name.rpartition(".")[2]
        if hook == "on_exception":
            self._finish(sys.exception())
            self.describe()
            return
        if self._logs and action_name.startswith("[LightningModule]"):
            self._log_at_last_hook(marker, hook)
        marker.action_started(hook)
        wanted = self._record_functions
        if wanted is None or hook in wanted or action_name in wanted:
            span = torchblame.region(action_name).start()
            self._spans.setdefault((threading.get_ident(), action_name), []).append(span)

    def stop(self, action_name: str) -> None:
        if not (marker := self._marker):
            return
        if spans := self._spans.get(key := (threading.get_ident(), action_name)):
            spans.pop().stop()
            if not spans:
                del self._spans[key]
        if sys.exception() is self._handled:  # else the step has failed, and stays open
            marker.action_stopped(action_name, action_name.rpartition(".")[2])

    def summary(self) -> str:
        """One report for each kind of step: `fit` has training's and validation's."""
        texts = {stage: self._style.text(self.profiler, stage) for stage in self._stages}
        return self._stats_to_str(texts) if texts else ""

    def describe(self) -> None:
        self._finish(None)
        if self._stages and (not self._local_rank or (self.filename and self.dirpath)):
            with warning_only("summary-failed", "the report was not written"):
                text = self.summary()  # first, so that a failure leaves no empty file
                self._create_report_file()
                self._prepare_streams()
                assert self._write_stream
                self._write_stream(text)
                self.teardown(self._stage)
        if self._unexported and self.dirpath and _local(self.dirpath):
            name = f"{self._prepare_filename(extension='')}.{time.time_ns()}.pt.trace.json"
            with warning_only("export-failed", "the Chrome trace was not written"):
                self.profiler.export_chrome_trace(os.path.join(self.dirpath, name))
        self._unexported = False

    def teardown(self, stage: str | None) -> None:
        self._finish(None)
        super().teardown(stage)

    def __del__(self) -> None:
        """The base class tears down here, which a forked worker or a refused argument can't do."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **dict.fromkeys(_LIVE), "_spans": {}, "_stages": []}

    def _log_at_last_hook(self, marker: StepMarker, hook: str) -> None:
        """By the time that Lightning asks for the report, it has closed its loggers."""
        trainer = marker.trainer
        last_hook, stage = _LAST_HOOKS[trainer.state.fn.value]
        has_loggers = trainer.is_global_zero and trainer.loggers
        if hook == last_hook and has_loggers and stage in marker.stages:
            with warning_only("log-failed", "the figures were not logged"):
                figures = headline_figures(self.profiler, stage)
                for logger in trainer.loggers:
                    logger.log_metrics(figures, step=trainer.global_step)

    def _create_report_file(self) -> None:
        """Lightning adds to the file, and would make it as readable as any other."""
        if self.filename and self.dirpath and _local(self.dirpath):
            os.makedirs(self.dirpath, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                report = Path(self.dirpath, self._prepare_filename())
                report.touch(mode_for_reports(self.profiler), exist_ok=False)

    def _finish(self, error: BaseException | None) -> None:
        if not (marker := self._marker):
            return
        self._marker = self._handled = None
        self._spans.clear()
        self.profiler.stop(error)
        self._stages = sorted(marker.stages)  # train comes before validate
        self._unexported = self._exports and bool(marker.stages)
        if self._listener:
            # A new list, since the Trainer may be looping over this one.
            others = [one for one in marker.trainer.callbacks if one is not self._listener]
            marker.trainer.callbacks, self._listener = others, None


def _profile_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in given.items():
        if name in _SWITCHES:
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
            options[_SWITCHES[name]] = value or options.get(_SWITCHES[name], False)
        elif name == "activities":
            options["device"] = _wants_device(value)
        elif name == "schedule" and value is None:  # to torch, no schedule means every step
            options[name] = "all"
        elif name in _PASSED_ON:
            options[name] = value
        else:
            known = ", ".join([*_PASSED_ON, "activities", *_SWITCHES])
            raise TypeError(f"BlameProfiler has no use for {name!r}. Of torch's, it takes {known}.")
    return options


def _wants_device(activities: object) -> bool:
    if not activities:
        return True
    kinds = list(activities) if isinstance(activities, Iterable) else [None]
    if not all(isinstance(kind, ProfilerActivity) for kind in kinds):
        raise TypeError(f"activities must be a list of ProfilerActivity, not {activities!r}")
    return any(kind != ProfilerActivity.CPU for kind in kinds)


def _local(path: str | Path | None) -> str | Path | None:
    """None for a URL: Lightning can write the report there, but a recording needs a disk."""
    return None if "://" in str(path) else path
