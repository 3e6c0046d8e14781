"""torch.compile: the program compiles as it would alone, and its regions are blamed."""

import json
import textwrap

import pytest
import torch
from harness import Project, Report, line_of

import torchblame

IS_OLD_TORCH = torch.__version__ < "2.10"

# The native recorder's programs import Dynamo themselves, under the launcher.
pytestmark = pytest.mark.preloaded("portable")

MODEL = """\
import json, sys, time
import torch
from torch import nn
from torch._dynamo.utils import counters, get_compilation_metrics
from torch.utils.data import DataLoader, TensorDataset

graphs, losses = [], []

def counting(graph, inputs):
    graphs.append([getattr(node.target, "__name__", node.target) for node in graph.graph.nodes])
    return graph.forward

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.big, self.head = nn.Linear(256, 256), nn.Linear(256, 2)

    def forward(self, x):  # forward
        return self.head(torch.tanh(self.big(x)))

def tell():
    breaks = sum(counters["graph_break"].values())
    compiled = [getattr(entry, "co_name", None) for entry in get_compilation_metrics()]
    print(json.dumps({"graphs": graphs, "breaks": breaks, "compiled": compiled, "losses": losses}))

torch.manual_seed(0)
net, x = Net(), torch.randn(256, 256)
optimizer = torch.optim.SGD(net.parameters(), lr=1e-4, momentum=0.9)
"""

# Four ways to compile. The first 12 steps are the recorded ones, less those that compile.
WAYS = (
    MODEL
    + """
def slow_backend(graph, inputs):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def compiler(graph, inputs):
        time.sleep(0.5)
        return make_boxed_func(graph.forward)

    counting(graph, inputs)
    return aot_autograd(fw_compiler=compiler, bw_compiler=compiler)(graph, inputs)

model = torch.compile(net, backend=slow_backend, dynamic=False)
for number in range(12):
    loss = model(x if number != 3 else x[:100]).sum()  # call
    loss.backward()  # backward
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

compiled_step = torch.compile(optimizer.step, backend=counting)
for _ in range(3):
    net(x).sum().backward()
    compiled_step()

@torch.compile(backend=counting)
def epoch(loader):
    for (batch,) in loader:
        loss = net(batch).sum()
        loss.backward()
        optimizer.step()
    return loss

for _ in range(2):
    losses.append(epoch(DataLoader(TensorDataset(x), batch_size=128)).item())

@torch.compile(backend=counting)
def fetch_and_step(batches):
    (batch,) = next(batches)
    loss = net(batch).sum()
    loss.backward()
    optimizer.step()
    return loss

batches = iter(DataLoader(TensorDataset(x), batch_size=128))
for _ in range(2):
    losses.append(fetch_and_step(batches).item())
tell()
"""
)
STEPS_OF_ALL_WAYS = 12 + 3 + 4 + 2

# The whole step is compiled, and has run, before the profiler starts.
WHOLE_STEP = (
    MODEL
    + """
import contextlib
import torchblame

wide = nn.Parameter(torch.randn(2000, 1000))
wide.grad = torch.ones_like(wide)
optimizer.add_param_group({"params": [wide]})
loader = DataLoader(TensorDataset(x.repeat(12, 1)), batch_size=256)

@torch.compiler.disable
def wait():
    time.sleep(0.02)  # eager

@torch.compile(backend=counting)
def step(batch):
    loss = net(batch).sum()
    loss.backward()
    wait()
    optimizer.step()  # optimizer
    net.zero_grad()
    return loss

def train(steps):
    for _, (batch,) in zip(range(steps), loader):
        loss = step(batch)  # call
        losses.append(loss.item())

train(2)
with torchblame.profile(out="out") if "profile" in sys.argv else contextlib.nullcontext():
    train(9)
train(2)
tell()
"""
)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """What each program compiles and computes with no profiler."""
    told = {}

    def run(source):
        if source not in told:
            project = Project(tmp_path_factory.mktemp("alone"), "native", preloaded=True)
            project.write(source)
            told[source] = json.loads(project.python("train.py").stdout)
        return told[source]

    return run


@pytest.fixture(scope="module")
def ways(record_once):
    return record_once(WAYS)


@pytest.fixture(scope="module")
def whole_step(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("run"), recorder, preloaded=True)
    project.write(WHOLE_STEP)
    done = project.python("train.py", "profile")
    report = project.report()
    report.process = done
    return report


def test_graphs_breaks_recompiles_and_losses_are_as_without_the_profiler(ways, alone):
    assert len(alone(WAYS)["graphs"]) >= 4
    assert json.loads(ways.process.stdout) == alone(WAYS)


def test_starting_and_stopping_the_profiler_recompiles_nothing(whole_step, alone):
    assert json.loads(whole_step.process.stdout) == alone(WHOLE_STEP)
    assert whole_step["steps"]["compile_ms"] is None


def test_every_step_is_found(ways, whole_step):
    assert ways["steps"]["seen"] == STEPS_OF_ALL_WAYS
    assert whole_step["steps"]["seen"] == 9


def test_the_first_window_waits_for_the_compiler(ways):
    steps = torchblame.load(ways.project.out).steps
    assert steps.filter("recorded")["step"].to_list()[:5] == [2, 4, 5, 6, 7]


def test_compiling_is_shown_apart_from_steady_time(ways):
    # Forward and backward, for two shapes, sleep half a second each.
    assert ways["steps"]["compile_ms"] > 2000
    assert ways.line("call")["total_ms"] < 500 * ways["steps"]["recorded"]
    assert "(compiling)" not in [row["function"] for row in ways["lines"] if row["total_ms"]]
    assert "compiling" in ways.project.screen()


@pytest.mark.skipif(IS_OLD_TORCH, reason="old Dynamo logs neither backward nor the guard")
def test_each_compilation_is_listed_with_its_function_and_failed_guard(ways):
    compiles = torchblame.load(ways.project.out).compiles
    first, backward, again, _ = compiles.head(4).iter_rows(named=True)
    for row in (first, backward, again):
        assert (row["function"], row["line"]) == ("forward", line_of(ways.source, "forward"))
        assert row["total_ms"] > 500
    assert first["reason"] == backward["reason"] == ""
    assert "expected 256, actual 100" in again["reason"]


def test_a_region_is_blamed_on_its_call_site_and_module(ways):
    call = ways.line("call")
    phases = {row["name"]: row["total_ms"] for row in ways["phases"]}
    assert call["op_ms"] > 0.5 * phases["forward"]
    assert call["backward_ms"] > 0.5 * phases["backward"]
    assert not any(row["total_ms"] for row in ways.rows("forward"))
    model = ways.module("_orig_mod")
    assert model["calls"] == ways["steps"]["recorded"]
    assert model["forward_ms"] > 0.5 * call["op_ms"]
    assert model["backward_ms"] > 0.5 * call["backward_ms"]


def test_modules_inside_a_region_are_not_shown_as_free(ways):
    for row in ways["modules"]:
        if row["class"] == "Linear":
            assert (row["calls"], row["forward_ms"], row["backward_ms"]) == (None, None, None)
    [pointer] = [row for row in ways["warnings"] if row["id"] == "compiled-regions"]
    assert "--compile-lines" in pointer["message"]


def test_a_whole_compiled_step_keeps_its_phases_and_eager_lines(whole_step):
    phases = {row["name"]: row["total_ms"] for row in whole_step["phases"]}
    assert whole_step.line("call")["backward_ms"] > 0.5 * phases["backward"] > 0
    assert phases["optimizer"] > 0
    if not IS_OLD_TORCH:  # which gives a call at a graph break the line before
        assert phases["optimizer"] > 0.8 * whole_step.line("optimizer")["op_ms"] > 0
    assert 15 < whole_step.per_step("eager", "python_ms") < 60
    total_ms = sum(row["total_ms"] for row in whole_step["lines"])
    assert total_ms == pytest.approx(whole_step["steps"]["recorded_ms"], rel=0.1)


# --compile-lines

LINES = """\
import sys
import torch
from torch import nn
import torchblame

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.big = nn.Linear(512, 512, bias=False)

    def forward(self, x, small):
        y = self.big(x)  # big
        y = y + x
        z = y.sin()  # sin
        return z + (small @ small)  # small

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, small):
        for block in self.blocks:
            x = block(x, small)  # block
        return x

torch.manual_seed(0)
net, x, small = Net(), torch.randn(512, 512), torch.ones(1, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=1e-6)

@torch.compile
def predict(model, x):
    return model(x, small)

def train(steps):
    for _ in range(steps):
        out = predict(net, x)  # call
        out.backward(x)
        optimizer.step()
        optimizer.zero_grad()

if "api" in sys.argv:
    train(1)
    with torchblame.profile(out="out", compile_lines=True):
        train(8)
else:
    train(8)
from torch._dynamo.utils import counters
print(counters["inductor"]["fxgraph_cache_hit"])
"""


needs_provenance = pytest.mark.skipif(IS_OLD_TORCH, reason="needs torch 2.10")


@pytest.fixture(scope="module")
def script_folder(tmp_path_factory):
    """One path for all runs, so that a later one is served by Inductor's cache."""
    return tmp_path_factory.mktemp("lines")


@pytest.fixture(scope="module")
def lines(script_folder, recorder):
    project = Project(script_folder, recorder, preloaded=recorder == "portable")
    project.out = script_folder / recorder
    return project.record(LINES, "--compile-lines")


def assert_lines_inside(report: Report):
    big, small, call = (report.line(marker) for marker in ("big", "small", "call"))
    assert big["function"] == "Block.forward"
    assert big["op_ms"] > 2 * small["op_ms"] > 0
    assert big["backward_ms"] > 2 * report.line("sin")["backward_ms"] > 0
    assert call["inclusive_ms"] > big["total_ms"] > 2 * call["total_ms"]
    # Two products forward and three backward. Some have swallowed the next line's addition.
    products = [op for op in report["ops"] if op["name"] in ("aten::mm", "aten::addmm")]
    rows = [row for op in products for row in op["lines"] if row["line"] == big["line"]]
    assert sum(row["calls"] for row in rows) == 5 * report["steps"]["recorded"]
    assert not any(row["estimated_ms"] for row in rows)


@needs_provenance
def test_time_inside_a_region_goes_to_its_lines(lines):
    assert_lines_inside(lines)
    assert [row["line"] for row in lines.line("big")["callers"]] == [line_of(LINES, "block")]
    assert "compiled-regions" not in lines.ids("warnings")


@needs_provenance
def test_time_inside_a_region_goes_to_its_modules(lines):
    layers = [lines.module(f"blocks.{number}.big") for number in range(2)]
    assert all(layer["forward_ms"] > 0 and layer["calls"] is None for layer in layers)
    backward_ms = sum(layer["backward_ms"] for layer in layers)
    assert backward_ms == pytest.approx(lines.line("big")["backward_ms"])


@needs_provenance
def test_a_fused_kernel_names_its_lines_and_the_split_is_labelled(lines):
    covered = {line_of(LINES, "sin"), line_of(LINES, "small")}
    fused = [op for op in lines["ops"] if {row["line"] for row in op["lines"]} >= covered]
    assert fused
    for kernel in fused:
        assert "cpp_fused" in kernel["name"]
        assert sum(row["self_ms"] for row in kernel["lines"]) == pytest.approx(
            kernel["self_ms"], abs=1e-4
        )
        assert all(row["estimated_ms"] > 0 for row in kernel["lines"])
    assert "fused-kernels" in lines.ids("warnings")
    table = lines.project.screen("--by", "op,line")
    assert any("~" in row and "y.sin()" in row for row in table.splitlines())


@needs_provenance
def test_lines_survive_a_cache_hit_and_reach_what_was_compiled_before(script_folder, lines):
    if lines["recorder"] != "native":
        pytest.skip("the same on both recorders")
    project = Project(script_folder, "native", preloaded=True)
    project.write(LINES)
    assert int(project.python("train.py", "api").stdout) >= 2
    assert_lines_inside(project.report())


@needs_provenance
def test_an_edit_that_only_moves_lines_is_not_served_the_old_ones(script_folder, lines):
    if lines["recorder"] != "native":
        pytest.skip("the same on both recorders")
    project = Project(script_folder, "native", preloaded=True)
    project.out = script_folder / "moved"
    assert_lines_inside(project.record("\n\n\n" + LINES, "--compile-lines"))


def test_inductor_is_not_imported_for_the_flag_and_a_torch_without_provenance_says_so(project):
    source = """
        import sys, torch, torchblame

        with torchblame.profile(out="out", compile_lines=True):
            torch.ones(2).sum()
            assert "torch._inductor" not in sys.modules
            from torch._inductor.codegen.wrapper import __dict__ as wrapper

            if hasattr(wrapper.get("PythonWrapperCodegen"), "write_provenance_debug_handle"):
                del wrapper["PythonWrapperCodegen"].write_provenance_debug_handle
            import torch._inductor.compile_fx
        assert not [finder for finder in sys.meta_path if "torchblame" in type(finder).__module__]
    """
    project.write(textwrap.dedent(source))
    assert project.python("train.py").stderr.count("[compile-lines-unsupported]") == 1
