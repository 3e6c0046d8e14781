"""`torchblame.diff`."""

import os
from collections.abc import Iterable

from torchblame.analysis.diff import Diff, compare, judge
from torchblame.analysis.model.run import Run
from torchblame.reading.loading import PathLike, load


class Comparison(Diff):
    """A `Diff` that shows itself, as text or in a notebook as the page."""

    def fails_above(self, limit: float) -> bool:
        """Whether `diff --fail-above` would fail. `limit` is a fraction: 0.05 for 5%."""
        return judge(self, limit)[0]

    def __repr__(self) -> str:
        from torchblame.report.terminal import console, diff

        return console.render(diff.sections(self, console.WIDTH), console.WIDTH)

    def _repr_html_(self) -> str:
        from torchblame.report.frame import framed
        from torchblame.report.html.diff import diff_payload
        from torchblame.report.html.document import document

        return framed(document(diff_payload(self)))


def diff(
    before: PathLike | Run,
    after: PathLike | Run,
    *,
    include: str | Iterable[str] = (),
    rank: int | None = None,
    stage: str | None = None,
) -> Comparison:
    """What got slower or faster. Each side is a path, read as by `load`, or what `load` gave."""
    packages = include if isinstance(include, str) else tuple(include)

    def side(given: object, name: str) -> tuple[Run, str]:
        if isinstance(given, Run):
            return given, name
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"{name} must be a path, or what torchblame.load gave, not {given!r}")
        return load(given, include=packages, rank=rank, stage=stage), os.fspath(given)

    (old, old_name), (new, new_name) = side(before, "before"), side(after, "after")
    return Comparison(**vars(compare(old, new, (old_name, new_name))))
