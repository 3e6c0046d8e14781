"""The fixes: when each applies, with what value, and how it is written. `inside/` applies them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from torchblame.trial.brief import Site
from torchblame.trial.changes import Advice, Argument, BeforeLoop, Change, CompileModel
from torchblame.trial.survey import MOST_WORKERS, Cycle, Survey, site_in

_FIRST_WORKERS = 8  # for a loader that has few; one that has more gets twice as many
_NO_LOADER = "no DataLoader gave the loop a batch"


class Proposal(NamedTuple):
    setting: str
    changes: Sequence[Change]
    value: Any = None  # for the probe


class Needless(NamedTuple):
    status: Literal["already", "not-applicable"]
    reason: str


@dataclasses.dataclass(frozen=True)
class Fix:
    propose: Callable[[Survey], Proposal | Needless]
    cycle: Cycle | None = None
    moves_loading: bool = False  # to other processes, which may change the data
    changes_numerics: bool = False  # so it is tried only when asked for
    wraps_models: bool = False


def _workers(survey: Survey) -> Proposal | Needless:
    if not (loaders := survey.all("epoch")):
        return Needless("not-applicable", _NO_LOADER)
    present = max(loader["num_workers"] for loader in loaders)
    count = min(survey.cores, max(_FIRST_WORKERS, 2 * present), MOST_WORKERS)
    sites = _sites(loader for loader in loaders if loader["num_workers"] < count)
    if not sites:
        return Needless("already", f"it has {present} workers, and {_cores(survey)}")
    changes = _loader_changes(survey, sites, "num_workers", str(count), position=5)
    return Proposal(f"num_workers={count}", changes, count)


def _persistent_workers(survey: Survey) -> Proposal | Needless:
    if not (loaders := [loader for loader in survey.all("epoch") if loader["num_workers"]]):
        return Needless("not-applicable", "no DataLoader has workers")
    if not (sites := _sites(loader for loader in loaders if not loader["persistent_workers"])):
        return Needless("already", "its workers persist")
    if not survey.epoch_steps:
        return Needless(
            "not-applicable",
            f"no second epoch began in {survey.steps:,} steps. If one comes later, raise "
            "--time-limit",
        )
    changes = _loader_changes(
        survey, sites, "persistent_workers", "True", needs_positive="num_workers"
    )
    return Proposal("persistent_workers=True", changes)


def _pinned_memory(survey: Survey) -> Proposal | Needless:
    if not (loaders := survey.all("epoch")):
        return Needless("not-applicable", _NO_LOADER)
    if not (sites := _sites(loader for loader in loaders if not loader["pin_memory"])):
        return Needless("already", "its DataLoaders pin their batches")
    if not survey.settings["on_gpu"]:
        return Needless("not-applicable", "it uses no GPU")
    return Proposal("pin_memory=True", _loader_changes(survey, sites, "pin_memory", "True", 7))


def _loader_changes(
    survey: Survey,
    sites: list[Site | None],
    name: str,
    value: str,
    position: int | None = None,
    needs_positive: str | None = None,
) -> list[Change]:
    return [
        _in_trainer(survey, site, f"dataloader_{name}={value}")
        or Argument(site, "DataLoader", name, value, position, needs_positive=needs_positive)
        for site in sites
    ]


def _fused_optimizer(survey: Survey) -> Proposal | Needless:
    if not (optimizers := survey.all("optimizer")):
        return Needless("not-applicable", "it uses no optimizer that torch has a fused form of")
    plain = {site_in(event): event for event in optimizers if not event["has_option"]}
    if not plain:
        return Needless("already", "its {name} has `{option}=True`".format(**optimizers[0]))
    changes = [
        (event["name"] == "AdamW" and _in_trainer(survey, site, 'optim="adamw_torch_fused"'))
        or Argument(
            site,
            event["name"],
            event["option"],
            "True",
            replaces="foreach" if event["option"] == "fused" else None,
        )
        for site, event in plain.items()
    ]
    return Proposal(", ".join(sorted({f"{e['option']}=True" for e in plain.values()})), changes)


def _threads(survey: Survey) -> Proposal | Needless:
    workers = max((loader["num_workers"] for loader in survey.all("epoch")), default=0)
    count, present = max(survey.cores - workers, 1), survey.settings["threads"]
    if present <= count:
        return Needless("already", f"it has {_counted(present, 'thread')}, and {_cores(survey)}")
    site = site_in(survey.settings, "threads_site")
    change: Change = (
        Argument(site, "torch.set_num_threads", None, str(count), position=0)
        if site
        else Advice(f"Set `OMP_NUM_THREADS={count}` in its environment.")
    )
    return Proposal(f"{_counted(count, 'thread')}, from {present}", [change], count)


def _gc_freeze(survey: Survey) -> Proposal | Needless:
    if survey.settings["gc_calmed"]:
        return Needless("already", "it has frozen or disabled the garbage collector")
    return Proposal("gc.freeze()", [BeforeLoop(_stack(survey), "gc.freeze()", "gc")])


def _anomaly_off(survey: Survey) -> Proposal | Needless:
    if not (sites := _sites(survey.all("anomaly"))):
        return Needless("already", "anomaly detection is off")
    changes: list[Change] = [
        Advice("Pass `detect_anomaly=False` to Lightning's Trainer.")
        if site and site.library and survey.loop["framework"] == "lightning"
        else Argument(site, "torch.autograd.set_detect_anomaly", "mode", "False", position=0)
        for site in sites
    ]
    return Proposal("no anomaly detection", changes)


def _tf32(survey: Survey) -> Proposal | Needless:
    if survey.settings["uses_tf32"]:
        return Needless("already", "its float32 products may use TF32")
    if not survey.settings["has_tf32"]:
        return Needless("not-applicable", "it uses no GPU that has TF32")
    statement = 'torch.set_float32_matmul_precision("high")'
    change = _in_trainer(survey, None, "tf32=True") or BeforeLoop(
        _stack(survey), statement, "torch"
    )
    return Proposal("TF32 products", [change])


def _autocast(survey: Survey) -> Proposal | Needless:
    if not (models := survey.all("model")):
        return Needless("not-applicable", "its first step called no module with parameters")
    if any(model["mixed"] for model in models):
        return Needless("already", "it uses autocast, or a model that isn't float32")
    changes: list[Change] = [
        Advice(
            f'Run the forward pass and the loss under `torch.autocast("{model["device"]}", '
            "torch.bfloat16)`.",
            site_in(model),
        )
        for model in models[:1]
    ]
    if survey.loop["framework"] == "lightning":
        changes = [Advice('Pass `precision="bf16-mixed"` to Lightning\'s Trainer.')]
    elif setting := _in_trainer(survey, None, "bf16=True"):
        changes = [setting]
    return Proposal("bfloat16 autocast", changes)


def _compile(survey: Survey) -> Proposal | Needless:
    if not (models := survey.all("model")):
        return Needless("not-applicable", "its first step called no uncompiled module")
    if not (plain := [model for model in models if not model["compiled"]]):
        return Needless("already", "its model is compiled")
    changes: list[Change] = [CompileModel(site_in(m), m["torchs_own"]) for m in plain]
    if survey.loop["framework"] == "lightning":
        changes = [Advice("Give Lightning's Trainer `torch.compile(model)` to fit.")]
    elif setting := _in_trainer(survey, None, "torch_compile=True"):
        changes = [setting]
    return Proposal("torch.compile", changes)


def _in_trainer(survey: Survey, site: Site | None, setting: str) -> Advice | None:
    """Transformers' own setting, unless the user's code makes the thing itself."""
    if survey.loop["framework"] == "transformers" and (site is None or site.library):
        return Advice(f"Pass `{setting}` to TrainingArguments.")
    return None


def _sites(events: Iterable[dict[str, Any]]) -> list[Site | None]:
    return list(dict.fromkeys(map(site_in, events)))


def _stack(survey: Survey) -> list[Site]:
    return [Site(*site) for site in survey.loop["stack"]]


def _cores(survey: Survey) -> str:
    return _counted(survey.cores, "core") + (" for each rank" if survey.ranks > 1 else "")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


FIXES = {
    "workers": Fix(_workers, "epoch", moves_loading=True),
    "persistent-workers": Fix(_persistent_workers, "epoch", moves_loading=True),
    "pinned-memory": Fix(_pinned_memory),
    "fused-optimizer": Fix(_fused_optimizer),
    "threads": Fix(_threads),
    "gc-freeze": Fix(_gc_freeze, "collection"),
    "anomaly-off": Fix(_anomaly_off),
    "tf32": Fix(_tf32, changes_numerics=True),
    "autocast": Fix(_autocast, changes_numerics=True, wraps_models=True),
    "compile": Fix(_compile, changes_numerics=True, wraps_models=True),
}

FIXES_FOR_FINDING = {
    "data-starved": ("workers", "persistent-workers"),
    "worker-restarts": ("persistent-workers",),
    "step-spikes": ("gc-freeze", "persistent-workers"),
    "blocking-copies": ("pinned-memory",),
    "unfused-optimizer": ("fused-optimizer",),
    "too-many-threads": ("threads",),
    "anomaly-mode": ("anomaly-off",),
    "float32-products": ("tf32", "autocast"),
    "fusable-chain": ("compile",),
    "many-small-ops": ("compile",),
    "launch-bound": ("compile",),
}
