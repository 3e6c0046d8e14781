"""What a frame is: the user's code, a library's, torch's, generated, or our own."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from torchblame.store.schema import COMPILED_MODULE_MARKER, RESUMED_FUNCTION, FrameKind

# The file of the frame that enters a module inside TorchScript, whose calls can't be counted.
SCRIPT_MODULE_MARKER = "<torchscript>"
# What the JIT calls the part of a function that it differentiates as a whole.
SCRIPT_GRAPH = "<forward op>"

_MADE_BY_JIT = (SCRIPT_GRAPH, "fallback_function")
_DEFINITION = re.compile(r"\s*def (\w+)")
_TORCH_PACKAGES = {"torch", "functorch", "torchgen", "triton"}
_TYPED_IN = ("<ipython-input", "<python-input", "<stdin>", "<console>")
_INDUCTOR_FILE = re.compile(r"/torchinductor_[^/]*/|/[a-z0-9]{2}/c[a-z0-9]{51}\.py$")
_BACKWARD_CALLS = {
    "torch/autograd/__init__.py": ("backward", "grad"),
    "torch/autograd/graph.py": ("_engine_run_backward",),
}
# Where the compiler is entered: a file, and the start of a function's name.
_COMPILER = {
    "torch/_dynamo/convert_frame.py": "",
    "torch/_dynamo/backends/common.py": "AotAutograd.__call__.<locals>",
    "torch/_inductor/compile_fx.py": "compile_fx",
}


class Author(Enum):
    USER = auto()
    LIBRARY = auto()
    TORCH = auto()
    STDLIB = auto()
    GENERATED = auto()
    BUILTIN = auto()
    TORCHBLAME = auto()


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    function: str
    line: int
    kind: int
    package: str
    author: Author
    is_forward: bool
    calls_module: bool
    starts_backward: bool
    checkpoints: bool
    compiles: bool
    runs_graph: bool  # a compiled graph, or the runtime around one
    resumes: bool  # the rest of a compiled function, after a graph break
    wraps_optimizer: bool
    loads_data: bool
    starts_worker: bool


def written_function(function: str, kind: int, text: str | None, line: int) -> str:
    """Where the JIT has moved a line into a function of its own, the one that it was written in."""
    if kind != FrameKind.SCRIPT or function not in _MADE_BY_JIT:
        return function
    depth = None
    for source in reversed((text or "").split("\n")[:line]):
        indent = len(source) - len(source.lstrip())
        # A `)` at the start of a line may end a signature.
        if source.strip()[:1] not in ("", "#", ")") and (depth is None or indent < depth):
            if found := _DEFINITION.match(source):
                return found[1]
            depth = indent or depth  # only a string's text is at the margin
    return "forward"


def describe(
    file: str, function: str, line: int, kind: int, package: str, include: tuple[str, ...]
) -> Frame:
    path = "/" + file.replace("\\", "/")
    function, resumes = RESUMED_FUNCTION.subn(r"\1", function)
    name = function.rpartition(".")[2]
    author = _author(file, path, kind, package, include)
    in_torch = path[path.rfind("/torch/") + 1 :] if "/torch/" in path else ""
    return Frame(
        file,
        function,
        line,
        kind,
        package,
        author,
        is_forward=name == "forward",
        calls_module=(in_torch == "torch/nn/modules/module.py" and name == "_call_impl")
        or file == COMPILED_MODULE_MARKER,
        starts_backward=name in _BACKWARD_CALLS.get(in_torch, ()),
        checkpoints=in_torch == "torch/utils/checkpoint.py",
        compiles=in_torch in _COMPILER and function.startswith(_COMPILER[in_torch]),
        runs_graph=author is Author.GENERATED
        or in_torch.startswith(("torch/_inductor/", "torch/_functorch/_aot_autograd/")),
        resumes=bool(resumes),
        wraps_optimizer=in_torch == "torch/optim/optimizer.py",
        loads_data=in_torch.startswith("torch/utils/data/"),
        starts_worker=in_torch == "torch/utils/data/_utils/worker.py" and name == "_worker_loop",
    )


def _author(file: str, path: str, kind: int, package: str, include: tuple[str, ...]) -> Author:
    if kind == FrameKind.BUILTIN or file in (SCRIPT_MODULE_MARKER, COMPILED_MODULE_MARKER):
        return Author.BUILTIN
    if file.startswith("<frozen"):
        return Author.STDLIB
    if (file.startswith("<") and not file.startswith(_TYPED_IN)) or _INDUCTOR_FILE.search(path):
        return Author.GENERATED
    if package == "torchblame":
        return Author.USER if "/torchblame/demo/" in path else Author.TORCHBLAME
    if not package or any(_is_within(path, package, name) for name in include):
        return Author.USER
    if package == "stdlib":
        return Author.STDLIB
    return Author.TORCH if package in _TORCH_PACKAGES else Author.LIBRARY


def _is_within(path: str, package: str, name: str) -> bool:
    """`name` is a package as pip or `import` spells it, or a dotted part of one."""
    name = name.replace("-", "_")
    folder = "/" + name.replace(".", "/")
    return package == name or (
        name.startswith(f"{package}.") and (f"{folder}/" in path or path.endswith(f"{folder}.py"))
    )
