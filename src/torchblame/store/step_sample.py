"""Which steps of a very long run have rows of their own. The pulse still counts them all.

Steps are kept in blocks. Each block has a fixed lot, and is kept if that is below a share which
falls as the run goes on. So the blocks under the final share are an even sample of the whole run.
"""

from typing import Any

ALL_KEPT = 50_000  # steps of a stage
LASTING_NS = 10 * 10**9  # a step this long is always kept
_SAMPLE, _BLOCK = 25_000, 250
_LOTS, _GOLDEN_LOTS = 10**9, 618_033_989  # no period of the program's falls in step with these


def is_sampled(step: Any, share: float) -> Any:
    """For one step's number, or for a column of them."""
    return step // _BLOCK * _GOLDEN_LOTS % _LOTS < share * _LOTS


def kept_share(step: int) -> float:
    """Of the blocks, once the run has come to this step."""
    return 1.0 if step < ALL_KEPT else _SAMPLE / (step - step % _BLOCK)
