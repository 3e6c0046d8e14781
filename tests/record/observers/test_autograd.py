"""Autograd's corners. Costs are planted as sleeps where they can be, since those never shrink."""

import pytest

pytestmark = pytest.mark.preloaded

PROGRAM = """
import time, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        time.sleep(0.01)  # python in forward
        return x.exp()  # operator in forward

    @staticmethod
    def backward(ctx, grad):
        time.sleep(0.03)
        return grad * 2

def slow_hook(grad):
    time.sleep(0.02)  # hook
    return grad.clone()  # operator in hook

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(256, 256)

    def forward(self, x):
        return self.fc(x).tanh()  # block

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.reentrant, self.modern = Block(), Block(), Block()

    def forward(self, x):
        a = self.plain(x)
        b = checkpoint(self.reentrant, x, use_reentrant=True)
        c = checkpoint(self.modern, x, use_reentrant=False)
        return a.sum() + b.sum() + c.sum()

def functional(w):
    return torch.mm(x.detach(), w).sum()  # under grad

model = Net()
x = torch.randn(1024, 256, requires_grad=True)
w = torch.randn(256, 256, requires_grad=True)
tiny = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for step in range(7):
    custom = Slow.apply(tiny)  # apply
    hooked = tiny * 3  # hooked
    hooked.register_hook(slow_hook)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = torch.mm(w[:16], w)  # autocast
    (model(x) + custom.sum() + hooked.sum() + low.sum()).backward()  # backward

    inner = torch.mm(x, w).sin()  # differentiated twice
    (first,) = torch.autograd.grad(inner.sum(), x, create_graph=True)  # grad
    first.sum().backward()  # second backward
    torch.func.grad(functional)(w.detach())  # func
    optimizer.step()
"""


@pytest.fixture(scope="module")
def report(record_once):
    return record_once(PROGRAM)


def test_a_custom_backward_is_blamed_on_the_apply_line(report):
    assert 29 < report.per_step("apply", "backward_ms") < 90


def test_a_custom_forward_shows_its_own_lines(report):
    assert 7 < report.per_step("python in forward", "python_ms") < 40
    assert report.per_step("operator in forward", "ops") == 1


def test_a_hook_is_blamed_on_its_own_lines(report):
    assert 15 < report.per_step("hook", "python_ms") < 60
    assert report.per_step("operator in hook", "ops") == 1
    assert report.per_step("hooked", "backward_ms") < 10


@pytest.mark.parametrize("path", ["reentrant", "modern"])
def test_recomputation_is_labelled_and_charged_once(report, path):
    block, plain = report.module(path), report.module("plain")
    assert block["calls"] == plain["calls"] == 5
    assert not plain["recompute_ms"]
    assert 0.25 < block["recompute_ms"] / block["forward_ms"] < 4
    assert 0.3 < (block["backward_ms"] - block["recompute_ms"]) / plain["backward_ms"] < 3
    assert report.line("block")["recompute_ms"] > block["recompute_ms"]
    assert report.module("")["backward_ms"] > block["backward_ms"] + plain["backward_ms"]


def test_double_backward_goes_to_the_first_forward(report):
    line = report.line("differentiated twice")
    callers = report.per_step("grad", "backward_ms") + report.per_step(
        "second backward", "backward_ms"
    )
    assert line["backward_ms"] > 1.5 * line["op_ms"]
    assert callers < 0.5 * report.per_step("differentiated twice", "backward_ms")


@pytest.mark.parametrize("marker", ["under grad", "autocast"])
def test_transforms_keep_the_link(report, marker):
    assert report.line(marker)["backward_ms"] > 0.2 * report.line(marker)["op_ms"] > 0


def test_nothing_is_counted_twice(report):
    total_ms = sum(line["total_ms"] or 0 for line in report["lines"])
    assert total_ms == pytest.approx(report["steps"]["recorded_ms"], rel=0.05)
