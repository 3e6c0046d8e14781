"""Turns edits into a diff that `git apply` takes, in the folder where `try` ran."""

import difflib
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchblame.trial.source import Edit, read_source


def patch_root() -> Path:
    """The repository's top; outside one, the working directory."""
    here = Path.cwd().resolve()
    return next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)


def can_patch(file: str, root: Path) -> bool:
    return Path(file).resolve().is_relative_to(root)


def as_patch(edits: Sequence[Edit], fixes: Iterable[str], root: Path) -> bytes:
    # `git apply` passes over this line, and we know our own files by it.
    lines = [f"Made by torchblame try: {', '.join(fixes)}\n\n".encode()]
    for file in sorted({edit.file for edit in edits}):
        source = read_source(file)
        assert source, "an edit comes from a source that was read"
        content = source.content
        own = sorted(dict.fromkeys(e for e in edits if e.file == file), key=lambda e: e[1:3])
        for edit in reversed(own):
            content = content[: edit.start] + edit.text + content[edit.end :]
        name = os.fsencode(Path(file).resolve().relative_to(root).as_posix())
        old, new = _quoted(b"a/" + name), _quoted(b"b/" + name)
        lines.append(b"diff --git %s %s\n" % (old, new))
        before, after = (io.BytesIO(text).readlines() for text in (source.content, content))
        for line in difflib.diff_bytes(difflib.unified_diff, before, after, old, new):
            lines.append(
                line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
            )
    return b"".join(lines)


def _quoted(name: bytes) -> bytes:
    """As git writes a name that holds a space, a quote or worse."""
    escaped = b"".join(
        bytes([byte]) if 32 <= byte < 127 and byte not in b'"\\' else b"\\%03o" % byte
        for byte in name
    )
    return name if escaped == name and b" " not in name else b'"%s"' % escaped
