"""Loops with no ordinary optimizer or DataLoader have steps too, and the schedule applies."""

from collections import Counter
from itertools import pairwise

import pytest
from forking import record_each
from harness import Project, assert_scheduled

from torchblame.store.reader import read_process
from torchblame.store.schema import Role

HEAD = """
import copy, time, torch
from torch import nn
from torch.utils.data import DataLoader
model, x = nn.Linear(8, 8), torch.ones(4, 8)
weight = torch.ones(128, 128, requires_grad=True)

def loss_of(weight):
    return (weight @ weight).mean()

def work(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        model(x)
"""

PROGRAMS = {
    "by_hand": """
        for _ in range(20):
            loss_of(weight).backward()
            with torch.no_grad():
                weight -= 1e-6 * weight.grad
            weight.grad = None
    """,
    "accumulated_by_hand": """
        for _ in range(20):
            for _ in range(3):
                loss_of(weight).backward()
            with torch.no_grad():
                weight -= 1e-6 * weight.grad
            weight.grad.zero_()
    """,
    "through_data": """
        for _ in range(120):
            loss_of(weight).backward()
            weight.data -= 1e-6 * weight.grad.data
            weight.grad.data.zero_()
    """,
    "two_models_by_hand": """
        for _ in range(20):
            loss_of(weight).backward()
            weight.grad = None
            model(x).sum().backward()
            model.zero_grad()
    """,
    "autograd_grad": """
        for _ in range(20):
            inner = weight
            for _ in range(4):
                [gradient] = torch.autograd.grad(loss_of(inner), inner, create_graph=True)
                inner = inner - 1e-6 * gradient
            [gradient] = torch.autograd.grad(loss_of(inner), weight)
            weight.data -= 1e-6 * gradient
    """,
    "func": """
        value = weight.detach()
        for _ in range(20):
            value = value - 1e-6 * torch.func.grad(loss_of)(value)
    """,
    "attack_inside_a_step": """
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(20):
            for _ in range(10):
                torch.autograd.grad(loss_of(weight), weight)
            model(x).sum().backward()
            optimizer.step()
    """,
    "new_optimizers": """
        kept = []
        for _ in range(20):
            pair = [copy.deepcopy(model) for _ in range(2)]
            kept += [torch.optim.SGD(net.parameters()) for net in pair]
            for net, optimizer in zip(pair, kept[-2:]):
                net(x).sum().backward()
                optimizer.step()
    """,
    "skipped_by_scaler": """
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.GradScaler("cpu")
        for step in range(20):
            optimizer.zero_grad()
            scaler.scale(model(x).sum() * (float("inf") if step % 3 == 0 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
    "inside_backward": """
        optimizers = {p: torch.optim.SGD([p]) for p in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
        for _ in range(20):
            model(x).sum().backward()
    """,
    "evaluation": """
        @torch.no_grad()
        def estimate_loss():
            work(0.1)

        optimizer = torch.optim.SGD(model.parameters())
        for step in range(40):
            model(x).sum().backward()
            optimizer.step()
            if step % 10 == 0:
                estimate_loss()
    """,
    "evaluation_in_the_update": """
        for step in range(40):
            loss_of(weight).backward()
            with torch.no_grad():
                weight -= 1e-6 * weight.grad
                weight.grad = None
                if step % 10 == 9:
                    work(0.1)
    """,
    "rollouts": """
        def env_step():
            time.sleep(0.01)

        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(4):
            for _ in range(10):
                with torch.inference_mode():
                    work(0.001)
                env_step()
            for _ in range(10):
                model(x).sum().backward()
                optimizer.step()
    """,
    "teacher": """
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(20):
            with torch.no_grad():
                work(0.006)
                time.sleep(0.1 * (step == 12))
            model(x).sum().backward()
            optimizer.step()
    """,
    "bare_inference": """
        encoder = nn.Sequential(nn.Linear(8, 8))
        with torch.no_grad():
            for _ in range(150):
                hidden = encoder(x)
                for _ in range(3):
                    model(hidden)
    """,
}


@pytest.fixture(scope="module")
def tables(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("loops"), recorder)
    assert "warning" not in record_each(project, PROGRAMS, HEAD).stderr
    return lambda name: read_process(next((project.folder / name).glob("main-*"))).tables


def steps_of(tables, stage="train"):
    return [step for step in tables["steps"].to_pylist() if step["stage"] == stage]


def milliseconds(step):
    return (step["end_ns"] - step["start_ns"]) / 1e6


@pytest.mark.parametrize(
    ("name", "count", "found_by"),
    [
        ("by_hand", 20, "backward"),
        ("accumulated_by_hand", 20, "backward"),
        ("through_data", 120, "backward"),
        ("two_models_by_hand", 20, "backward"),
        ("autograd_grad", 20, "grad"),
        ("func", 20, "grad"),
        ("attack_inside_a_step", 20, "optimizer"),
        ("new_optimizers", 20, "optimizer"),
        ("skipped_by_scaler", 20, "optimizer"),
        ("inside_backward", 20, "optimizer-in-backward"),
        ("teacher", 20, "optimizer"),
        ("bare_inference", 150, "module"),
    ],
)
def test_each_pass_is_a_step_under_the_schedule(tables, name, count, found_by):
    steps = tables(name)["steps"].to_pylist()
    assert Counter(step["found_by"] for step in steps) == {found_by: count}
    assert_scheduled([step["step"] for step in steps if step["recorded"]], count)


@pytest.mark.parametrize(
    ("name", "stage", "count"),
    [
        ("evaluation", "validate", 3),  # the first is inside the warm-up
        ("evaluation_in_the_update", "validate", 4),
        ("rollouts", "rollout", 3),  # the first is inside the start-up
    ],
)
def test_work_without_gradients_between_steps_is_a_stage_of_its_own(tables, name, stage, count):
    train, apart = steps_of(tables(name)), steps_of(tables(name), stage)
    assert (len(train), len(apart)) == (40, count)
    assert min(map(milliseconds, apart)) >= 95
    assert max(map(milliseconds, train[2:])) < 95
    edges = sorted((step["start_ns"], step["end_ns"]) for step in train + apart)
    assert all(before[1] <= after[0] for before, after in pairwise(edges))


def test_an_interlude_is_recorded_once_its_line_is_known(tables):
    assert [step["recorded"] for step in steps_of(tables("rollouts"), "rollout")] == [0, 1, 0]


@pytest.mark.parametrize("name", ["by_hand", "autograd_grad", "func"])
def test_weights_and_gradients_are_known_without_a_module_or_an_optimizer(tables, name):
    storages = tables(name)["storages"].to_pylist()
    roles = {row["role"] for row in storages if row["bytes"] == 128 * 128 * 4}
    assert roles == {Role.PARAMETER, Role.GRADIENT}
