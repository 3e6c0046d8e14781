"""Words for the variable that keeps a leak."""

from torchblame.analysis.findings.facts import Row
from torchblame.analysis.model.wording import place


def kept_by(leak: Row) -> str:
    """A sentence, after a space; nothing where no keeper is known."""
    if not leak["kept_in"]:
        return ""
    if leak["kept_file"] is None or (leak["kept_file"], leak["kept_line"]) == (
        leak["file"],
        leak["line"],
    ):
        return f" It is kept in `{leak['kept_in']}`."
    return f" {place(leak['kept_file'], leak['kept_line'])} keeps it, in `{leak['kept_in']}`."
