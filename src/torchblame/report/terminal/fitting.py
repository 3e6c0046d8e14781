"""Fits a screen into a number of rows, by showing less of what matters least."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from torchblame.report.terminal.console import Section, render

Form = Callable[[], Sequence[Section]]


def fit(
    blocks: Mapping[str, Sequence[Form]],
    by_worth: Sequence[str],
    height: int,
    width: int,
    pointer: Section,
) -> list[Section]:
    """Each block has its forms, the fullest first. `pointer` ends a screen that was shortened.

    All start at their shortest, even if that is too much, and grow in the order of `by_worth`.
    """

    @cache
    def drawn(name: str, form: int) -> tuple[Sequence[Section], int]:
        sections = blocks[name][form]()
        return sections, sum(_rows(section, width) + 1 for section in sections if section)

    def rows(chosen: Mapping[str, int]) -> int:
        return sum(drawn(*choice)[1] for choice in chosen.items()) - 1

    chosen, ending = dict.fromkeys(blocks, 0), []
    if (full := rows(chosen)) > height:
        chosen = {name: len(forms) - 1 for name, forms in blocks.items()}
        for name in by_worth:
            longer = chosen | {name: chosen[name] - 1}
            if rows(longer) <= max(height - _rows(pointer, width) - 1, rows(chosen)):
                chosen = longer
        ending = [pointer] * (rows(chosen) < full)
    return [*(section for choice in chosen.items() for section in drawn(*choice)[0]), *ending]


def _rows(section: Section, width: int) -> int:
    return render([section], width).count("\n")
