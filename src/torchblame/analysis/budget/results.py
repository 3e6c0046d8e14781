"""What is known of the whole run. Times are the wall's, on the thread that runs the loop."""

from dataclasses import dataclass, field

import polars as pl

START_UP, BETWEEN, EXIT = "start-up", "between stages", "exit"
OWN_WORK = "torchblame"  # its own work: setting up when torch is imported, and between steps
UNFINISHED = "since the last step"  # in a job that is still running, or was killed
STEPLESS = "without steps"  # the rest of a program in which none were found


@dataclass(frozen=True)
class Budget:
    """With several ranks, tables that have no `rank` hold the mean over ranks.

    A *place* is the columns `file`, `line` and `function`, blamed as in `Run.lines`. Time with no
    line has a null `file`, and a `function` in brackets. `error_ms` is a figure's standard error.
    """

    total_ms: float
    # name, total_ms. They add up to `total_ms`: start-up, each stage, between stages, exit,
    # and the other names above where they apply.
    parts: pl.DataFrame
    # Costliest first: the place, source, total_ms, backward_ms (inside the total, and shared out
    # by the recorded steps), error_ms, rough (it may be more than 5% off), and the `part` that has
    # most of it.
    lines: pl.DataFrame
    part_lines: pl.DataFrame  # as `lines`, with a row for each part that a line is in

    # From the end of warm-up to the end of the last step, in all stages and between them.
    steady_ms: float
    steady_steps: float  # the reported stage's steps in that time
    steady_lines: pl.DataFrame  # as `lines`

    # That time in pieces, in order: rank, stretch, stage (null between steps), kind, first_step,
    # last_step, steps, start_ms (since the program's start), total_ms. The kinds are "usual",
    # "observed" (slowed by recording), "long" (much longer than their neighbours) and "between".
    # Stretches of different kinds interleave, so `steps` may be fewer than the numbers span.
    stretches: pl.DataFrame
    stretch_lines: pl.DataFrame  # rank, stretch, the place, total_ms, error_ms

    # The long steps that have counts of their own: rank, stretch, stage, step, total_ms, and
    # usual_ms, the median of its neighbours. Their lines are in `stretch_lines`.
    long_steps: pl.DataFrame

    # rank, time_ms (since the program's start), resident_bytes, highest_bytes (of the readings
    # since the previous row), workers (the DataLoader workers alive) and workers_bytes (their sum).
    resident: pl.DataFrame

    sources: dict[str, str] = field(default_factory=dict)  # the files of the costliest lines
    # False where the program started the profiler, so that its imports and set-up were not seen.
    from_launch: bool = True

    @property
    def title(self) -> str:
        return "Whole run" if self.from_launch else "Since the profiler started"
