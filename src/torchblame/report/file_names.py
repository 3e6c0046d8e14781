"""What to call a source file."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PureWindowsPath

from torchblame.analysis.model.wording import with_package

_MOST_PARTS = 4


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """The shortest ending of each path that tells it from the others, after its package."""
    # A Windows path splits at both kinds of slash.
    parts = {path: PureWindowsPath(path).parts or (path,) for path in paths}
    names: dict[str, str] = {}
    for length in range(1, _MOST_PARTS + 1):
        endings = {path: "/".join(parts[path][-length:]) for path in parts}
        counts = Counter(endings.values())
        for path, ending in endings.items():
            if counts[ending] == 1 and not ending.startswith("__"):  # `__init__.py` says nothing
                names.setdefault(path, ending if length < len(parts[path]) else path)
    shown = {path: with_package(path, names.get(path, path)) for path in parts}
    alike = Counter(shown.values())  # one package, installed twice
    return {path: name if alike[name] == 1 else path for path, name in shown.items()}
