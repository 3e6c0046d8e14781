"""The speed of `generate`."""

from rich.text import Text

from torchblame.analysis.model.run import Run
from torchblame.analysis.time.generation import GENERATION
from torchblame.report.terminal.console import Section
from torchblame.report.terminal.text import figure, ms, plain, plural


def section(run: Run) -> Section:
    if not (found := run.results[GENERATION]):
        return []
    speeds = [f"{figure(found.tokens_per_s)} tokens/s", f"prefill {ms(found.prefill_ms)}"]
    if found.decode_ms is not None:
        speeds.append(f"decode {ms(found.decode_ms)} a token")
    tokens = f"{found.prompt_tokens:,} prompt and {found.new_tokens:,} new tokens"
    return [
        Text.assemble(("Generation", "bold"), "  " + " · ".join(speeds)),
        plain(f"  {plural(found.requests, 'request')}, {tokens}. A step is one token.", "dim"),
    ]
