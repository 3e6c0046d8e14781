import pytest

pytestmark = pytest.mark.preloaded

PROGRAM = """
import torch
from torch import nn

@torch.jit.script
def scripted(x, w):
    small = x[:2] + 1  # scripted light
    big = torch.mm(x, w)  # scripted heavy
    return big.sum() + small.sum()

def traceable(x, w):
    small = x[:2] + 1  # traced light
    big = nn.functional.linear(x, w)  # traced heavy
    return big.sum() + nn.functional.relu(small).sum()

class Inner(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc = nn.Linear(256, width)

    def forward(self, x):
        return self.fc(x).sum()  # inner

class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Inner(4), Inner(1024)])

    def forward(self, x):
        total = x[0, 0]
        for layer in self.layers:
            total = total + layer(x)
        return total

class Saved(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(256, 256))

    def forward(self, x):
        small = x[:2] + 1  # loaded light
        return torch.mm(x, self.w).sum() + small.sum()  # loaded heavy

@torch.jit.script
def whole(x, w, v):
    first = torch.mm(x, w)  # whole heavy
    gate = torch.tanh(first)  # whole pointwise
    return torch.mm(gate, v).relu()  # whole light

x, w = torch.randn(1024, 256), torch.randn(256, 256, requires_grad=True)
traced = torch.jit.trace(traceable, (x, w))
torch.jit.script(Saved()).save("saved.pt")
models = nn.ModuleDict({
    "scripted": torch.jit.script(Outer()),
    "traced": torch.jit.trace(Outer(), x),
    "loaded": torch.jit.load("saved.pt"),
})
u, v = x.clone().requires_grad_(), torch.randn(256, 2, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0)
for step in range(12):
    loss = scripted(x, w)  # calls scripted
    loss = loss + traced(x, w)  # calls traced
    loss = loss + models["loaded"](x)  # calls loaded
    loss = loss + models["scripted"](x) + models["traced"](x)
    loss = loss + whole(u, w, v).sum()  # calls whole
    loss.backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def report(record_once):
    return record_once(PROGRAM, "--schedule", "wait=4,warmup=1,active=7")


@pytest.mark.parametrize("kind", ["scripted", "traced", "loaded"])
def test_the_line_inside_is_blamed_forward_and_backward(report, kind):
    heavy, light = report.line(f"{kind} heavy"), report.line(f"{kind} light")
    assert heavy["op_ms"] > 3 * light["op_ms"] > 0
    assert heavy["backward_ms"] > 0.3 * heavy["op_ms"]
    assert report.line(f"calls {kind}")["inclusive_ms"] > heavy["total_ms"]


def test_a_graph_that_is_differentiated_as_a_whole_has_its_backward_on_its_own_lines(report):
    heavy, pointwise, light = (report.line(f"whole {n}") for n in ("heavy", "pointwise", "light"))
    assert any(op["name"].endswith("DifferentiableGraphBackward") for op in report["ops"])
    assert heavy["backward_ms"] > heavy["op_ms"] > light["backward_ms"] > 0
    assert heavy["estimated_ms"] == 0  # a product is found by its place in the order
    assert pointwise["estimated_ms"] == pytest.approx(pointwise["backward_ms"], abs=0.01)
    assert pointwise["backward_ms"] > 0
    call = report.line("calls whole")["line"]
    on_call = {op["name"] for op in report["ops"] if call in [at["line"] for at in op["lines"]]}
    assert "aten::sum" in on_call
    assert not on_call & {"aten::mm", "aten::mul", "aten::neg"}
    assert {line["function"] for line in (heavy, pointwise, light)} == {"whole"}
    assert "script-graphs" in report.ids("warnings")


@pytest.mark.parametrize("kind", ["scripted", "traced"])
def test_modules_inside_keep_their_paths(report, kind):
    heavy, light = report.module(f"{kind}.layers.1.fc"), report.module(f"{kind}.layers.0.fc")
    assert heavy["class"] == "Linear"
    assert heavy["forward_ms"] > 3 * light["forward_ms"] > 0
    assert heavy["backward_ms"] > 3 * light["backward_ms"] > 0
    assert report.module(kind)["calls"] == 7


def test_a_torch_layer_inside_is_blamed_on_the_line_that_calls_it(report):
    # The portable recorder knows that line in the scripted copy, but not in the traced one.
    kinds = ["scripted", "traced"] if report["recorder"] == "native" else ["scripted"]
    layers_ms = sum(report.module(f"{kind}.layers.1.fc")["forward_ms"] for kind in kinds)
    assert report.line("inner")["op_ms"] > 0.9 * layers_ms
