"""The whole of `try`: survey the program, choose the fixes, and give each its trial."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable, Sequence

from torchblame.errors import TorchblameError, say
from torchblame.masking import mask_text
from torchblame.record.program.cores import usable_cores
from torchblame.trial.brief import Brief
from torchblame.trial.changes import Written
from torchblame.trial.fixes import FIXES, FIXES_FOR_FINDING, Needless, Proposal
from torchblame.trial.pairs import Pairs
from torchblame.trial.patch import can_patch, patch_root
from torchblame.trial.results import Trial, Trials
from torchblame.trial.runs import Program, Run, follow
from torchblame.trial.survey import Survey

_FIRST_SILENCE_S = 600.0  # nothing is known yet of how long it takes to start
_LEAST_SILENCE_S, _SILENCE_FACTOR = 30.0, 5
_COMPILING_S = 600.0
_SURVEY_SHARE = 0.1  # of the time limit, to wait for an epoch's end or a full collection
_JUDGE_SURVEY_EVERY_S = 0.2
_MOST_RECORDED_STEPS = 5000


@dataclasses.dataclass(frozen=True)
class Limits:
    time_limit_s: float  # for each fix
    run_s: float  # timed in each run
    hang_after_s: float | None = None


def conduct(
    program: Program, asked: Sequence[str], limits: Limits, progress: Callable[[Trial], None]
) -> Trials:
    """With nothing `asked` for, the program's findings choose."""
    possible = asked or [name for name, fix in FIXES.items() if not fix.changes_numerics]
    say("running the program once, to see its loop")
    first_run, survey = _take_survey(program, possible, limits)
    silence_s = max(_LEAST_SILENCE_S, _SILENCE_FACTOR * first_run.longest_silence_s)
    names, findings = list(dict.fromkeys(asked)), None
    if not asked:
        say("recording it, for findings")
        findings = _findings(program, survey)
        names = [*dict.fromkeys(n for id in findings for n in FIXES_FOR_FINDING.get(id, ()))]

    def try_fix(name: str) -> Trial:
        fix = FIXES[name]
        proposal = fix.propose(survey)
        if isinstance(proposal, Needless):
            reason = proposal.reason
            return Trial(fix=name, status=proposal.status, note=f"{reason[0].upper()}{reason[1:]}.")
        say(f"trying {name}")
        window = survey.window(fix.cycle, limits.run_s, proposal.value if name == "workers" else 0)
        hang_after_s = limits.hang_after_s or silence_s + _COMPILING_S * (name == "compile")
        trial = Pairs(
            program, survey, name, proposal, window, limits.time_limit_s, hang_after_s, progress
        ).decide()
        if trial.verdict != "faster":
            return trial
        return dataclasses.replace(trial, changes=_written(proposal))

    trials = [try_fix(name) for name in names if name in possible]
    return Trials(trials, [name for name in names if name not in possible], findings)


def _take_survey(program: Program, names: Sequence[str], limits: Limits) -> tuple[Run, Survey]:
    fixes, cores = [FIXES[name] for name in names], usable_cores()
    next_look = 0.0

    def is_enough(run: Run) -> bool:
        nonlocal next_look
        if (now := time.monotonic()) < next_look:
            return False
        survey = Survey(run.events, run.ranks, cores)
        cycles = {fix.cycle for fix in fixes if fix.cycle}
        enough = survey.is_enough(cycles, limits.run_s, _SURVEY_SHARE * limits.time_limit_s)
        # Looking takes longer as the steps add up, and takes a core from the program.
        next_look = now + max(_JUDGE_SURVEY_EVERY_S, 10 * (time.monotonic() - now))
        return enough

    brief = Brief(
        watch_models=any(fix.wraps_models for fix in fixes),
        check_data=any(fix.moves_loading for fix in fixes),
    )
    run = program.run(brief, is_enough, limits.hang_after_s or _FIRST_SILENCE_S)
    survey = Survey(run.events, run.ranks, cores)
    if not survey.can_be_timed:
        raise _why_no_trial(run, survey, program.sandbox.network)
    if run.ending in ("crashed", "hung"):
        say(
            f"warning [trial-cut-short]: the program failed after {survey.steps:,} steps "
            f"({run.last_words}). The trials stop before that."
        )
    return run, survey


def _why_no_trial(run: Run, survey: Survey, has_network: bool) -> TorchblameError:
    if run.ending == "exited":
        return TorchblameError(
            "too-few-steps",
            f"the program ended after {survey.steps} steps, too few to time. If it resumed a "
            "finished run, give it a new one. If its loop wasn't found, name it with --step-at.",
        )
    hosts = [mask_text(event["host"]) for event in run.in_any_process("remote")]
    if not has_network and (hosts or any(e["network"] for e in run.in_any_process("failure"))):
        wanted = f" to reach {hosts[0]}" if hosts else ""
        return TorchblameError(
            "needs-network",
            f"the program seems to need the network{wanted}, and a trial has none: "
            f"{run.last_words}\nDownload its data first, or pass --allow-network, with which it "
            "can also upload.",
        )
    if run.ending == "hung":
        return TorchblameError(
            "program-hung",
            f"without any fix, the program made {run.last_words}. If it is only slow to start, "
            "raise --hang-after.",
        )
    return TorchblameError(
        "program-failed",
        f"without any fix, the program failed: {run.last_words}\nSee that it runs by itself. "
        "If it does, it needs something that a trial is kept from; --unconfined lifts that.",
    )


def _findings(program: Program, survey: Survey) -> list[str]:
    from torchblame.reading.loading import load

    folder, steps = program.sandbox.new_folder(), min(survey.steps, _MOST_RECORDED_STEPS)
    out = folder / "recording"
    record = ["run", "--out", str(out), "--stop-after", str(steps)]
    record += ["--step-at", program.step_at] if program.step_at else []
    command = [sys.executable, "-P", "-m", "torchblame", *record, "--", *program.command]
    with program.sandbox.run(command, folder, {}) as confined:
        # It sends no events, so this bounds the whole run, with a build of the recorder.
        run = follow(confined, lambda _: False, 2 * _FIRST_SILENCE_S, math.inf)
    try:
        return list(dict.fromkeys(load(out).findings["id"]))
    except TorchblameError as error:
        cause = error.message if run.ending == "exited" else run.last_words
        raise TorchblameError(
            "program-failed", f"the program could not be recorded: {cause}\nName a fix with --fix."
        ) from error


def _written(proposal: Proposal) -> list[Written]:
    root, written = patch_root(), {}
    for change in (change.write() for change in proposal.changes):
        if not all(can_patch(edit.file, root) for edit in change.edits):
            change = dataclasses.replace(change, edits=())
        written[change.text, change.site] = change
    return list(written.values())
