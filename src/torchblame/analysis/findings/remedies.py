"""Advice that several rules give, in the terms of the framework that runs the loop."""

from torchblame.analysis.findings.facts import Facts
from torchblame.analysis.findings.program import framework, lines_with
from torchblame.analysis.model.wording import place

LESS_OFTEN = "Do that work less often or in the background, or make it cheaper."


def for_framework(facts: Facts, plain: str, lightning: str = "", transformers: str = "") -> str:
    own = {"lightning": lightning, "transformers": transformers, None: plain}
    return own[framework(facts.run)] or plain


def loader_setting(facts: Facts, setting: str) -> str:
    """To follow "Pass", for a setting such as `num_workers=4`."""
    made = lines_with(facts.run, r"DataLoader\(")
    if len(made) == 1 and (file := made[0][0]):
        return f"`{setting}` to the DataLoader at {place(file, made[0][1])}"
    plain = f"`{setting}` to the DataLoader"
    if made:
        return plain
    return for_framework(
        facts,
        plain,
        lightning=f"{plain} in `train_dataloader()`",
        transformers=f"`dataloader_{setting}` to `TrainingArguments`",
    )


def persistent_workers(facts: Facts) -> str:
    setting = loader_setting(facts, "persistent_workers=True")
    return f"The workers start anew each epoch: pass {setting}."


def restarts_workers(facts: Facts) -> bool:
    loaders = facts.run.metas[0].loaders
    return any(loader["num_workers"] and not loader["persistent_workers"] for loader in loaders)


def for_occasional_work(facts: Facts, file: str, line: int) -> str:
    fetches = facts.costs.filter(phase="data", file=file, line=line).height > 0
    return persistent_workers(facts) if fetches and restarts_workers(facts) else LESS_OFTEN
