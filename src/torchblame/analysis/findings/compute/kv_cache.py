"""Generation that runs the whole sequence again for each new token."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from torchblame.analysis.findings.compute.work import IS_PRODUCT, shrunk, token_lookups
from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.findings.program import above_modules, model_call, runs_through, users_line
from torchblame.analysis.model.wording import listed

ID = "no-kv-cache"

_CHOOSING = ["aten::argmax", "aten::multinomial", "aten::topk", "aten::max"]
_FEWEST_LENGTHS = 3
# A product of fewer rows than this takes no less time: reading its weights is what it does.
_FEWEST_ROWS_ON_CPU, _FEWEST_ROWS_ON_GPU = 8, 64


def find(facts: Facts) -> Iterator[Finding]:
    run = facts.run
    if run.stage != "decode" and not _generates_by_hand(facts):
        return
    # Speculative decoding has a cache, and gives the model a few more or fewer tokens each time.
    if not (growing := _growing_ids(facts)) or runs_through(run, r"transformers/cache_utils\.py$"):
        return
    stack, sequences, lengths = growing
    length = sum(lengths) / len(lengths)
    fewest = _FEWEST_ROWS_ON_GPU if run.device else _FEWEST_ROWS_ON_CPU
    in_model = pl.col("root").is_not_null()
    changes = (
        shrunk(
            facts, in_model & IS_PRODUCT, max(sequences, fewest) / max(sequences * length, fewest)
        ),
        shrunk(facts, in_model & ~IS_PRODUCT, 1 / length),
    )
    if not facts.matters(saving_ms := facts.saving(*changes)):
        return
    place = model_call(run, stack)
    fix = "Keep each layer's keys and values from token to token, and feed only the newest token."
    if not facts.costs["op"].str.contains("softmax|attention").any():
        fix = "Keep the model's state from token to token, and feed only the newest token."
    if run.stage == "decode":
        place = users_line(run, above_modules(run, stack))
        fix = "Pass `use_cache=True` to `generate`."
    elif runs_through(run, r"(^|/)transformers/models/"):
        fix = (
            "Call `model.generate`; or feed only the newest token, with `use_cache=True` and the "
            "last output's `past_key_values`."
        )
    yield Finding(
        "Each new token runs the model on the whole sequence again: on "
        f"{listed(lengths[:3])} tokens in successive steps.",
        fix,
        *place,
        saving_ms=saving_ms,
        changes=changes,
    )


def _generates_by_hand(facts: Facts) -> bool:
    """Unlike a loop over texts that are sorted by length, it chooses a token and appends it."""
    outside = facts.costs.filter(pl.col("root").is_null())["op"]
    is_loop = facts.run.stage == "predict" and facts.run.summary.found_by != "batch"
    return is_loop and "aten::cat" in outside and outside.is_in(_CHOOSING).any()


def _growing_ids(facts: Facts) -> tuple[int, int, list[int]] | None:
    """An embedding whose ids get longer by one: its stack, its sequences, and those lengths."""
    seen = defaultdict(list)
    for stack, shape, _ in token_lookups(facts):
        if len(shape) == 2:
            seen[stack].append(shape)
    for stack, shapes in seen.items():
        for axis in (1, 0):
            lengths = sorted({shape[axis] for shape in shapes})
            others = {shape[1 - axis] for shape in shapes}
            successive = [n for n in lengths if n + 1 in lengths or n - 1 in lengths]
            # With a cache, some step has a single token.
            if len(others) == 1 and lengths[0] > 1 and len(successive) >= _FEWEST_LENGTHS:
                return stack, others.pop(), successive
    return None
