"""Autograd's anomaly detection, left on. It is known by what it does, however it was turned on."""

from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.findings.program import (
    FRAME_FILE,
    NOWHERE,
    Place,
    framework,
    line_with,
    runs_through,
    under,
    users_line,
)
from torchblame.analysis.model.wording import duration
from torchblame.analysis.patterns import PATTERNS
from torchblame.analysis.replay.changes import BACKWARD, Change

ID = "anomaly-mode"

_LEAST_SHARE, _LEAST_MS = 0.02, 0.1  # the cure is sure, and free
_FINDS_NAN = "aten::_is_any_true"
_CHECKS = [_FINDS_NAN, "aten::isnan", "aten::ne", "aten::any", "aten::item"]
_CHECKS += ["aten::_local_scalar_dense"]
_TRACEBACKS = r"(^|/)torch/fx/traceback\.py$"
_SAVES_TRACEBACK = FRAME_FILE.str.contains(_TRACEBACKS) & (
    pl.col("frame_function") == "format_stack"
)
_LIGHTNINGS = r"\bdetect_anomaly\s*=\s*(?!False)"
_TORCHS = r"detect_anomaly\((?!\s*(mode\s*=\s*)?False)|set_anomaly_enabled\(\s*True"


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    checks = facts.costs.filter(pl.col("backward_ms") > 0, op=_FINDS_NAN)
    if not checks.height and not runs_through(run, _TRACEBACKS):  # as with `check_nan=False`
        return
    change = Change(under(run, _SAVES_TRACEBACK) | (BACKWARD & pl.col("op").is_in(_CHECKS)))
    saving_ms = facts.saving(change)
    if not facts.matters(saving_ms, _LEAST_SHARE, _LEAST_MS):
        return
    fix = "Remove this once the NaN is found, or call `torch.autograd.set_detect_anomaly(False)`."
    place = _turned_on_at(facts)
    if framework(run) == "lightning" and place != line_with(run, _TORCHS):
        fix = "Pass `detect_anomaly=False` to Lightning's `Trainer`."
        place = line_with(run, _LIGHTNINGS) or place
    elif place == NOWHERE:
        fix = "Remove the call of `torch.autograd.set_detect_anomaly(True)` or `detect_anomaly()`."
    yield Finding(
        "Anomaly detection is on: autograd saves a traceback for every operator and checks every "
        f"gradient for NaN, which takes {duration(saving_ms)} a step.",
        fix,
        *place,
        saving_ms=saving_ms,
        changes=(change,),
    )


def _turned_on_at(facts: Facts) -> Place:
    """The source has to say it where recording began later."""
    calls = facts.run.results[PATTERNS].setting_calls.filter(setting="anomaly_detection")
    if calls.height:
        return users_line(facts.run, calls["stack"][-1])
    return line_with(facts.run, _TORCHS) or NOWHERE
