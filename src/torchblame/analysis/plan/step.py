"""Reads the step to replay: its blocks on one device, and the operators that made them."""

from dataclasses import dataclass

import polars as pl

from torchblame.analysis.memory.blocks import ALWAYS, live_at
from torchblame.analysis.memory.ledger import Ledger
from torchblame.analysis.memory.windows import device_rows, located
from torchblame.analysis.model.stages import Kind, Linked, Outline, Phase
from torchblame.errors import TorchblameError
from torchblame.store.schema import NONE, OpKind, Role
from torchblame.store.source import EARLIEST_NS

_MOST_STEPS = 5  # the first window


@dataclass(frozen=True)
class RecordedStep:
    linked: Linked
    ledger: Ledger
    row: int  # of `linked.steps`
    alike: list[int]  # the rows that it was chosen from
    has_shapes: bool
    start_ns: int
    end_ns: int
    # `Ledger.blocks` that were live at some time in it, in order of birth, with their lines and:
    #   op       the row of `linked.ops` that made it, or NONE
    #   owner    the module of a parameter, its gradient or its state; `module` is the stack's
    #   part     one of `PARTS`
    blocks: pl.DataFrame

    @property
    def device(self) -> str:
        return self.ledger.device

    @property
    def number(self) -> int:
        return int(self.linked.steps["step"][self.row])

    @property
    def ops(self) -> pl.DataFrame:
        """Its operators in time order. `op` is the row of `linked.ops`."""
        return ops_of(self.linked, self.row)


def ops_of(linked: Linked, row: int) -> pl.DataFrame:
    return linked.ops.filter(pl.col("op_kind") != NONE, step=row).sort("start_ns", "depth")


def read_step(process: Outline, device: str, until_ns: int = EARLIEST_NS) -> RecordedStep:
    """The fullest step of the first window. The ledger is read at least until `until_ns`."""
    steps = process.steps.with_row_index("row").filter("observed", stage=process.stage)
    steps = steps.filter("recorded") if steps["recorded"].any() else steps.tail(1)
    steps = steps.filter(pl.col("found_by") != "run").head(_MOST_STEPS)
    if steps.is_empty():
        raise TorchblameError(
            "plan-no-step",
            "no whole step was recorded, so there is nothing to replay. Record a few at a batch "
            "size that fits: `torchblame run --stop-after 7 train.py`.",
        )
    linked = process.linker.between(EARLIEST_NS, max(steps["end_ns"][-1] + 1, until_ns))
    storages = device_rows(linked, "storages", device)
    allocs = located(linked, device).drop("reserved_bytes")
    ledger = Ledger(linked, device, allocs, storages, storages.height > 0)
    calls = linked.ops.filter(op_kind=OpKind.OPERATOR)
    shaped = calls.filter((pl.col("shapes") != NONE).mean().over("step") > 0.5)["step"].unique()
    if (with_shapes := steps.filter(pl.col("row").is_in(shaped.implode()))).height:
        steps = with_shapes

    def height(step: tuple[int, int, int]) -> int:
        during = ledger.curve.filter(pl.col("time_ns").is_between(step[1], step[2]))
        return max(during["bytes"].top_k(1), default=0)

    # Of equals the last, since the step before it has shapes too.
    row, start_ns, end_ns = max(steps.select("row", "start_ns", "end_ns").rows()[::-1], key=height)
    blocks = blocks_between(linked, ledger, start_ns, end_ns)
    if not (blocks["born_ns"] >= start_ns).any():
        raise TorchblameError(
            "plan-no-memory",
            f"the recorded steps show no allocation on {device}. Record without --no-memory.",
        )
    alike, has_shapes = steps["row"].to_list(), with_shapes.height > 0
    return RecordedStep(linked, ledger, row, alike, has_shapes, start_ns, end_ns, blocks)


def blocks_between(linked: Linked, ledger: Ledger, start_ns: int, end_ns: int) -> pl.DataFrame:
    """As `RecordedStep.blocks`."""
    born, role = pl.col("born_ns"), pl.col("role")
    blocks = ledger.blocks.filter(born < end_ns, pl.col("died_ns") >= start_ns)
    older = blocks.filter(born < start_ns)["bytes"].sum()
    unknown = live_at(ledger.curve, pl.Series([start_ns - 1])).item() - older
    if unknown > 0:  # only the allocator's totals show it
        rest = {"bytes": unknown, "born_ns": ALWAYS, "died_ns": end_ns + 1, "seen": False}
        rest |= dict.fromkeys(["stack", "module", "role"], NONE)
        blocks = pl.concat([blocks, pl.DataFrame([rest])], how="diagonal_relaxed")

    made = device_rows(linked, "allocs", ledger.device).sort("time_ns", maintain_order=True)
    made = made.with_columns(born_ns=ledger.allocs["time_ns"])
    made = made.filter(born.is_in(blocks.filter("seen")["born_ns"].implode()), pl.col("bytes") > 0)
    made = linked.locate(made.select("thread", "time_ns", "stack", "born_ns"))
    blocks = blocks.join(made.select("born_ns", "op"), on="born_ns", how="left")

    forward = (pl.col("phase") == Phase.FORWARD) | (pl.col("kind") == Kind.RECOMPUTE)
    parts = {
        Role.PARAMETER: "parameters",
        Role.GRADIENT: "gradients",
        Role.OPTIMIZER_STATE: "optimizer_state",
        Role.CUBLAS_WORKSPACE: "cublas_workspace",
    }
    blocks = blocks.with_columns(
        pl.col("op", "phase", "kind").fill_null(NONE),
        owner="module",
        part=pl.when(role != NONE)
        .then(role.replace_strict(parts, default="other"))
        .when(forward & (born >= start_ns))
        .then(pl.lit("activations"))
        .otherwise(pl.lit("other")),
        # What a first step sets up is there from the start of any other.
        born_ns=pl.when(role != NONE, role != Role.GRADIENT, pl.col("died_ns") >= end_ns)
        .then(born.clip(upper_bound=start_ns - 1))
        .otherwise(born),
    )
    return linked.with_lines(blocks).sort("born_ns", "bytes", "stack")
