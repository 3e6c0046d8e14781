"""What to call a run."""

import shlex
from pathlib import PureWindowsPath

from torchblame.analysis.model.run import Run


def title_of(run: Run) -> str:
    """The command, without the folders of the machine that it ran on."""
    meta = run.metas[0]
    if meta.argv:
        return shlex.join([PureWindowsPath(meta.argv[0]).name, *meta.argv[1:]])
    path = PureWindowsPath(meta.id)
    text = path.parent.name if run.ranks.height > 1 and path.parent.name else path.name
    return text.encode(errors="replace").decode()
