"""The rules about work that a model need not do, or could do in a faster form."""

from torchblame.analysis.findings.compute import (
    attention,
    checkpointing,
    evaluation,
    float32_products,
    fusable_chain,
    kv_cache,
    no_sync,
    padding,
)

# Two of these share their ids with rules about memory, and report for both.
COMPUTE_RULES = (
    no_sync,
    kv_cache,
    padding,
    evaluation,
    checkpointing,
    attention,
    float32_products,
    fusable_chain,
)
