"""Tells operators, backward nodes, ranges and steps apart."""

from collections.abc import Callable

import polars as pl

from torchblame.importers.inputs import input_columns, lookup
from torchblame.importers.parsing.vocabulary import Vocabulary
from torchblame.store.schema import NONE, OpKind, SpanKind

STEP = r"^ProfilerStep#\d+$"
_FETCH = "enumerate(DataLoader)#"
_TORCH_RANGE = (
    r"^(ProfilerStep#|Optimizer\.|enumerate\(Data|nccl:[^:]|gloo:[^:]|DistributedDataParallel\.)"
)
_COMPILE_RANGE = r"\(dynamo_timed\)$"
_TASK = "autograd::engine::evaluate_function"
_UNNUMBERED_NODES = ["torch::autograd::AccumulateGrad", "torch::autograd::GraphRoot"]
_SEQ_BITS = 40


def named(words: Vocabulary, test: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
    """Apply a test to each distinct name once, rather than to each event."""
    texts = pl.DataFrame({"text": list(words.names)}, schema={"text": pl.String})
    return pl.col("name").is_in(texts.select(test(pl.col("text"))).to_series().arg_true().to_list())


def split_ranges(
    ops: pl.DataFrame, annotations: pl.DataFrame, words: Vocabulary
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Operators and `record_function` ranges, which had one category until 2022."""
    is_range = named(words, lambda text: text.str.contains(_TORCH_RANGE))
    if (ops["typed"] == 0).any() and any(name.startswith("aten::") for name in words.names):
        foreign = named(words, lambda text: ~text.str.contains(r"::|Backward|^detach_?$"))
        is_range |= (pl.col("typed") == 0) & (pl.col("seq") < 0) & foreign
    ranges = ops.filter(is_range).select(annotations.columns)
    return ops.filter(~is_range) if ranges.height else ops, pl.concat([annotations, ranges])


def op_table(ops: pl.DataFrame, words: Vocabulary, stacks: list[int]) -> pl.DataFrame:
    """`stacks` has the stack of each of `words.call_stacks`, or is empty."""
    numbered = pl.col("seq").is_between(0, 2**_SEQ_BITS - 1)
    is_task = named(words, lambda text: text.str.starts_with(_TASK))
    is_node = numbered & (pl.col("forward_thread") > 0)
    unnumbered = named(words, lambda text: text.is_in(_UNNUMBERED_NODES))
    kind = (
        pl.when(is_task)
        .then(int(OpKind.BACKWARD_TASK))
        .when(is_node | unnumbered)
        .then(int(OpKind.BACKWARD_NODE))
        .otherwise(int(OpKind.OPERATOR))
    )
    return ops.select(
        "thread",
        "name",
        "start_ns",
        "dur_ns",
        kind=kind.cast(pl.Int8),
        stack=lookup("call_stack", stacks),
        seq=pl.when(numbered & ~is_task).then(_seq(ops, words)).otherwise(NONE),
        seq_count=(numbered & ~is_task & ~is_node).cast(pl.Int32),
        seq_thread=pl.when(is_node & ~is_task).then("forward_thread").otherwise(NONE),
        **input_columns(ops, words),
    )


def span_table(ranges: pl.DataFrame, words: Vocabulary) -> pl.DataFrame:
    is_fetch = named(words, lambda text: text.str.starts_with(_FETCH))
    is_compile = named(words, lambda text: text.str.contains(_COMPILE_RANGE))
    kind = (
        pl.when(is_fetch)
        .then(int(SpanKind.FETCH))
        .when(is_compile)
        .then(int(SpanKind.COMPILE))
        .otherwise(int(SpanKind.ANNOTATION))
    )
    loader = words.names["DataLoader"]  # a trace doesn't name the dataset
    return ranges.with_columns(
        kind=kind.cast(pl.Int8),
        name=pl.when(is_fetch).then(loader).otherwise("name"),
        stack=NONE,
        key=NONE,
    )


def _seq(ops: pl.DataFrame, words: Vocabulary) -> pl.Expr:
    """Each process of a merged trace numbers its nodes from 0, so keep them apart."""
    pids = {thread: words.threads.pids[thread] for thread in ops["thread"].unique()}
    order = {pid: place for place, pid in enumerate(sorted(set(pids.values())))}
    if len(order) < 2:
        return pl.col("seq")
    offsets = {thread: order[pid] << _SEQ_BITS for thread, pid in pids.items()}
    return pl.col("seq") + pl.col("thread").replace_strict(offsets, return_dtype=pl.Int64)
