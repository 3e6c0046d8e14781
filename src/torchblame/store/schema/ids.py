"""What other tables refer to by id."""

from enum import IntEnum


class FrameKind(IntEnum):
    PYTHON = 0
    SCRIPT = 1  # inside TorchScript
    FUNCTION_START = 2  # imported: `line` is only the function's first line
    BUILTIN = 3  # imported: a C function or a module marker, with no source


TABLES: dict[str, dict[str, str]] = {
    # Operator, kernel, span and device names, and shapes.
    "names": {"id": "int32", "text": "string"},
    "sources": {
        "file": "string",
        "text": "string",  # empty when it could not be read
        # "" for the user's code, "stdlib", or the top-level name of an installed package.
        "package": "string",
    },
    "frames": {
        "id": "int32",
        "file": "string",
        "function": "string",  # qualified: `Block.forward`
        "line": "int32",
        "kind": "int8",  # FrameKind
    },
    "modules": {"id": "int32", "root": "string", "path": "string", "class": "string"},
    # A tree of call paths; a parent's id is below its children's. Stacks end at the first frame of
    # torch.compile's compiler, whose own operators are not recorded.
    "stacks": {
        "id": "int32",
        "parent": "int32",
        "frame": "int32",
        "module": "int32",  # set on the frame that enters the module (`Module._call_impl`)
    },
    # A thread may be listed again; the last row holds.
    "threads": {"thread": "int64", "name": "string"},
}
