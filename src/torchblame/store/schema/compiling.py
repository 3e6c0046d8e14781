"""What torch.compile did."""

import re

# The file of the frame that enters a module inside a compiled graph; see `graph_lines`.
COMPILED_MODULE_MARKER = "<torch.compile>"
# Dynamo's name for the rest of a function, after one graph break or more.
RESUMED_FUNCTION = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")


TABLES: dict[str, dict[str, str]] = {
    # One row for each compilation by torch.compile. `reason` is the failed guard of a recompile.
    "compiles": {
        "time_ns": "int64",
        "dur_ns": "int64",
        "file": "string",
        "line": "int32",
        "function": "string",
        "reason": "string",
    },
    # With --compile-lines: one row for each call path that a line of a generated file stands for.
    # `stack` starts at the compiled function. In it, a marker frame's function is a module's class
    # and how that function reaches it: `Linear L['self'].head`. `weight` counts elements touched.
    "graph_lines": {"file": "string", "line": "int32", "stack": "int32", "weight": "int64"},
}
