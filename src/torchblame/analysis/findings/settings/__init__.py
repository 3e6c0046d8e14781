"""The rules about a switch that is set wrongly. They are causes, so they run before the others."""

from torchblame.analysis.findings.settings import (
    anomaly_mode,
    blocking_copies,
    too_many_threads,
    worker_restarts,
)

SETTINGS_RULES = (anomaly_mode, too_many_threads, worker_restarts, blocking_copies)
