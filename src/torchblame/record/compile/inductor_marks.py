"""Makes Inductor write, above each kernel call that it generates, the lines the kernel covers.

The marks are comments in the generated file, so they come back with it from any cache.
"""

import functools
import hashlib
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from torchblame.record.hooking.import_watch import after_import
from torchblame.record.hooking.patches import Patches, hide_frame
from torchblame.record.hooking.shield import pass_on
from torchblame.record.memory import failures
from torchblame.record.rows import Rows
from torchblame.store.schema import COMPILED_MODULE_MARKER

# Followed by JSON: the kernel's name, and pairs of a call path and its weight.
MARK = "# torchblame lines 1: "

Frame = tuple[str, str, int]  # file, function, line

_FRAME = re.compile(r'^ {0,2}File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_CODEGEN_OPTIONS = {"cpp.enable_kernel_profile": True, "trace.provenance_tracking_level": 1}
_BACKWARD_MODULES = "fwd_nn_module_stack"
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "convolution")


class InductorMarks:
    def __init__(self, rows: Rows, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called once Inductor is imported, if this torch can do it."""
        self._rows = rows
        self._on_ready = on_ready
        self._patches = Patches()
        self._cancel = after_import("torch._inductor.compile_fx", self._install)

    def remove(self) -> None:
        self._cancel()
        self._patches.undo()

    def _install(self) -> None:
        try:
            from torch._inductor import codecache, config, graph, pattern_matcher
            from torch._inductor.codegen import wrapper
            from torch._inductor.runtime import triton_heuristics

            config.trace.provenance_tracking_level  # noqa: B018 - only whether it exists
            replace = self._patches.replace
            replace(wrapper.PythonWrapperCodegen, "write_provenance_debug_handle", self._marking)
            replace(graph.GraphLowering, "compile_to_module", _with_codegen_options)
            replace(codecache.FxGraphHashDetails, "__init__", _keyed_by_lines)
            replace(triton_heuristics.CachingAutotuner, "run", _as_operator)
            replace(pattern_matcher.Match, "replace_by_example", _keeping_the_product_line)
            # So that a backward node keeps its module when a pattern replaces it.
            replace(torch.fx.proxy, "_COPY_META_FIELDS", lambda old: [*old, _BACKWARD_MODULES])
            self._on_ready()
        except (AttributeError, ImportError):
            self._patches.undo()
            self._rows.note(
                "compile-lines-unsupported",
                f"--compile-lines is off: torch {torch.__version__} does not track where its "
                "kernels come from. Compiled regions are blamed on their call sites. Use torch "
                "2.10 or later.",
                aloud=True,
            )

    def _marking(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def write(wrapper: Any, kernel_name: str, debug_handle: int | None = None) -> None:
            original(wrapper, kernel_name, debug_handle)
            if debug_handle is None or wrapper.comment != "#":
                return
            try:
                paths = _kernel_paths(f"{kernel_name}:{debug_handle}")
            except Exception as error:
                pass_on(error)
                self._rows.note(
                    "compile-lines-failed",
                    f"Some kernels' lines could not be read ({failures.describe(error)}), so they "
                    "are blamed on their region's call site.",
                )
                return
            wrapper.writeline(MARK + json.dumps([kernel_name, list(paths.items())]))

        return write


def _with_codegen_options(original: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's settings are per thread, and backward may be compiled on autograd's."""

    @functools.wraps(original)
    def compile_to_module(*args: Any, **kwargs: Any) -> Any:
        try:
            with sys.modules["torch._inductor.config"].patch(_CODEGEN_OPTIONS):
                return original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    return compile_to_module


def _as_operator(original: Callable[..., Any]) -> Callable[..., Any]:
    """A Triton launch is no operator, so nothing would note the generated line that it is on."""
    operator = torch._C._profiler._RecordFunctionFast

    @functools.wraps(original)
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with operator(kernel.inductor_meta.get("kernel_name", "triton kernel")):
                return original(kernel, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    return run


def _keeping_the_product_line(original: Callable[..., Any]) -> Callable[..., Any]:
    """A replacement takes its last node's source, so `addmm` would be blamed on the addition."""

    @functools.wraps(original)
    def replace_by_example(match: Any, *args: Any, **kwargs: Any) -> Any:
        products = [node for node in match.nodes if _operator_name(node) in _PRODUCTS]
        if len(products) == 1 and products[0].stack_trace:
            for output in filter(None, match.output_nodes()):
                for key in ("stack_trace", "nn_module_stack", _BACKWARD_MODULES):
                    if key in products[0].meta:
                        output.meta[key] = products[0].meta[key]
                    else:
                        output.meta.pop(key, None)
        return original(match, *args, **kwargs)

    return replace_by_example


def _operator_name(node: Any) -> str:
    return str(getattr(node.target, "_opname", ""))


def _keyed_by_lines(original: Callable[..., None]) -> Callable[..., None]:
    """torch's caches ignore where a graph came from, and would return an older edit's lines."""

    @functools.wraps(original)
    def describe(details: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        original(details, gm, *args, **kwargs)
        digest = hashlib.sha256(MARK.encode())
        for part in gm.modules() if isinstance(gm, torch.nn.Module) else ():
            for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
                digest.update(ascii((node.stack_trace, _modules(node))).encode())
        details.torchblame_lines = digest.hexdigest()

    return describe


def _kernel_paths(kernel: str) -> Counter[tuple[Frame, ...]]:
    """The call paths of the graph's operations in this kernel, and the elements they touch."""
    provenance = sys.modules["torch._inductor.debug"]._inductor_triton_kernel_to_post_grad_node_info
    nodes = _nodes_by_name(sys.modules["torch._inductor.virtualized"].V.graph)
    covered = [nodes[name] for name in provenance.get(kernel, ()) if name in nodes]
    covered = [node for node in covered if node.op == "call_function" and node.stack_trace]
    working = [node for node in covered if not getattr(node.target, "is_view", False)]
    paths: Counter[tuple[Frame, ...]] = Counter()
    for node in working or covered:
        if path := _call_path(node):
            touched = (_elements(each.meta.get("val")) for each in (node, *_streamed_inputs(node)))
            paths[path] += max(1, *touched)
    return paths


def _nodes_by_name(lowering: Any) -> dict[str, Any]:
    if "_torchblame_nodes" not in vars(lowering):
        lowering._torchblame_nodes = {node.name: node for node in lowering.module.graph.nodes}
    return lowering._torchblame_nodes  # type: ignore[no-any-return]


def _streamed_inputs(node: Any) -> list[Any]:
    """A lookup reads only as much of its table as it returns."""
    name = _operator_name(node)
    return [] if name in ("embedding", "gather", "index", "index_select") else node.all_input_nodes


def _elements(value: object) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_elements, value))
    if not isinstance(value, torch.Tensor):
        return 0
    # A symbolic size is read from its hint: `int()` would add a guard.
    sizes: Any = value.shape
    return int(math.prod(n if isinstance(n, int) else n.node.hint or 1 for n in sizes))


def _modules(node: Any) -> list[tuple[str, Any]]:
    """How the traced code reached each module that the node is in, and its class."""
    entries = node.meta.get("nn_module_stack") or node.meta.get(_BACKWARD_MODULES) or {}
    return list(entries.values())


def _call_path(node: Any) -> tuple[Frame, ...]:
    """The node's frames, outermost first, with a marker where each module is entered."""
    frames = [(file, name, int(line)) for file, line, name in _FRAME.findall(node.stack_trace)]
    if not frames:
        return ()
    # The first frame is the compiled function's. torch's own layers leave no frame at all.
    path, rest = frames[:1], frames[1:]
    waiting: list[Frame] = []
    for expression, kind in _modules(node):
        if not isinstance(kind, type):
            continue
        waiting.append((COMPILED_MODULE_MARKER, f"{kind.__name__} {expression}", 0))
        forward = _forward_of(kind)
        start = next((i for i, frame in enumerate(rest) if frame[:2] == forward), None)
        if start is not None:
            path, rest, waiting = (
                [*path, *rest[:start], *waiting, rest[start]],
                rest[start + 1 :],
                [],
            )
    return (*path, *rest, *waiting)


def _forward_of(kind: type) -> tuple[str, str] | None:
    forward = getattr(kind, "forward", None)
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__  # type: ignore[union-attr]
    code = getattr(forward, "__code__", None)
    return (code.co_filename, code.co_name) if code else None
