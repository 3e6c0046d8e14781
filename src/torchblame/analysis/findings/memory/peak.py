"""What holds much of the peak without need. `analysis/memory/savings.py` measures it."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchblame.analysis.findings.facts import Facts, Finding
from torchblame.analysis.findings.program import NOWHERE, Place, lines_with
from torchblame.analysis.memory.results import Saving, SavingKind
from torchblame.analysis.model.run import Run
from torchblame.analysis.model.wording import amount


@dataclass
class PeakRule:
    ID: str
    kind: SavingKind
    evidence: str
    fix: str
    least_share: float = 0.15  # of the peak
    least_bytes: int = 16 * 2**20
    saved_share: float = 1.0  # the fix may need some of that memory itself

    def find(self, facts: Facts) -> Iterator[Finding]:
        run = facts.run
        found = [
            (saving, device)
            for device in (run.memory.ranks if run.memory else [])
            for saving in device.savings
            if saving.kind == self.kind and self._matters(saving)
        ]
        for saving, device in sorted(found, key=lambda pair: -pair[0].bytes)[:1]:
            place = saving.file, saving.line
            if self.kind == SavingKind.OLD_GRADIENTS:
                place = _zero_grad_line(run, place)
            held = f"{amount(saving.held_bytes)} of the {amount(saving.peak_bytes)}"
            yield Finding(
                self.evidence.format(held=held, device=device.device),
                self.fix,
                *place,
                facts.module_of(*place),
                device.rank if run.ranks.height > 1 else None,
                saving_bytes=min(saving.bytes, round(saving.held_bytes * self.saved_share)),
            )

    def _matters(self, saving: Saving) -> bool:
        judged = saving.held_bytes if self.kind == SavingKind.LOGITS else saving.bytes
        return saving.bytes >= self.least_bytes and judged >= self.least_share * saving.peak_bytes


def _zero_grad_line(run: Run, called_at: Place) -> Place:
    """A module's runs no operator, and may be too quick for a sample: then the source must say."""
    places = lines_with(run, r"\.zero_grad\(")
    if called_at in places:
        return called_at
    seen = set(run.stacks.select("frame_file", "frame_line").iter_rows())
    places = [place for place in places if place in seen] or places
    return places[0] if len(places) == 1 else NOWHERE


PEAK_RULES = (
    PeakRule(
        "evaluation-graph",
        SavingKind.IDLE_GRAPHS,
        "This call builds autograd graphs that no backward uses. "
        "They hold {held} peak on {device}.",
        "Run it under `torch.no_grad()` or `torch.inference_mode()`; `model.eval()` is not enough.",
    ),
    PeakRule(
        "stale-outputs",
        SavingKind.OLD_OUTPUTS,
        "What this line made in the step before is still alive: {held} peak on {device}.",
        "`del` it at the end of the step, or move the loop's body into a function.",
    ),
    PeakRule(
        "stale-gradients",
        SavingKind.OLD_GRADIENTS,
        "The last step's gradients live through forward: {held} peak on {device}.",
        "Call `zero_grad()` right after `optimizer.step()`.",
    ),
    PeakRule(
        "large-logits",
        SavingKind.LOGITS,
        "The logits, the loss's copies of them and their gradients hold {held} peak on {device}.",
        "Compute the last layer and the loss in chunks of rows, each under "
        "`torch.utils.checkpoint`, or use a fused linear cross-entropy.",
        least_share=0.5,
        saved_share=7 / 8,  # with eight chunks
    ),
    PeakRule(
        "unfused-attention",
        SavingKind.ATTENTION,
        "Attention matrices hold {held} peak on {device}. Fused attention keeps none.",
        "Use `F.scaled_dot_product_attention`, or `need_weights=False`. If you do already, it has "
        "fallen back to its plain form, as it does for dropout on a CPU.",
    ),
    PeakRule(
        "fragmentation",
        SavingKind.FRAGMENTS,
        "{held} reserved on {device} is beyond the peak. This line asked for blocks that no free "
        "one could hold, though there was room in all.",
        "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or pad inputs to a few sizes.",
        least_share=0.3,
        least_bytes=512 * 2**20,
    ),
)
