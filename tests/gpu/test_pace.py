"""A step takes as long as the device needs for it, however far ahead the host is."""

import pytest
from harness import Project, assert_scheduled, line_of, strict_json

import torchblame

pytestmark = pytest.mark.preloaded

HOST_AHEAD = """
import os, sys, torch
MS, later_ms = int(os.environ["MS"]), int(sys.argv[1])
model = torch.nn.Linear(64, 64).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(64, 64, device="cuda")
for step in range(210):
    torch.cuda._sleep(MS * (15 if step < 50 else later_ms))  # kernel
    loss = model(x).sum()
    loss.backward()
    optimizer.step()
    if step % 20 == 19:
        loss.item()
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory, recorder):
    """In a Python of its own, since its exit is tested too."""
    return Project(tmp_path_factory.mktemp("run"), recorder).record(HOST_AHEAD, args=["15"])


def test_the_step_is_the_devices_pace(report):
    assert report["steps"]["median_ms"] == pytest.approx(15, rel=0.05)
    assert report["steps"]["host_median_ms"] < 5
    assert "The GPU limits the step" in report.process.stderr


def test_every_step_has_its_pace_also_those_still_queued_at_exit(report):
    steps = torchblame.load(report.project.out).steps.slice(2)
    assert steps.height == 208
    assert steps["total_ms"].min() == pytest.approx(15, rel=0.05)
    assert steps["total_ms"].quantile(0.9) == pytest.approx(15, rel=0.05)


def test_the_wait_in_an_occasional_item_is_no_spike(report):
    assert "step-spikes" not in report.ids("findings")


def test_every_window_has_its_kernels_on_their_line(report):
    recorded = torchblame.load(report.project.out).steps.filter("recorded")["step"].to_list()
    assert_scheduled(recorded, 210)
    [kernel] = [row for row in report["kernels"] if "spin_kernel" in row["name"]]
    assert kernel["calls"] == len(recorded)
    assert report.per_step("kernel", "device_ms") == pytest.approx(15, rel=0.05)


def test_nothing_is_logged_or_warned_of(report):
    assert report.ids("warnings") == []
    assert ".cpp" not in report.process.stderr


def test_diff_names_a_kernel_that_slows_down_after_the_first_window(report, either):
    either.record(HOST_AHEAD, args=["30"])
    options = ["--json", "--fail-above", "10%"]
    done = either.torchblame("diff", report.project.out, either.out, *options, status=1)
    changes = strict_json(done.stdout)
    assert changes["step"]["after_ms"] == pytest.approx(30, rel=0.05)
    assert changes["lines"][0]["line"] == line_of(HOST_AHEAD, "kernel")


@pytest.mark.preloaded(False)
def test_the_pace_needs_no_tracer(simulator, either):
    source = HOST_AHEAD.replace("210", "60")
    report = either.record(source, args=["15"], env={"SIMGPU_CUPTI_FAILS": "1"})
    assert report["steps"]["median_ms"] == pytest.approx(15, rel=0.05)
    assert report.ids("warnings").count("device-failed") == 1
    assert {row["device_ms"] for row in report["lines"]} == {None}
    assert "The GPU limits the step" in report.process.stderr


PROBED = """
import ctypes, json, torch
simulator = ctypes.CDLL(None)
w = torch.ones(4, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0)
before, tracing = simulator.simgpu_synchronisations(), []
for step in range(130):
    w.sum().backward()
    optimizer.step()
    tracing.append(bool(simulator.simgpu_is_tracing()))
print(json.dumps([simulator.simgpu_synchronisations() - before, tracing]))
"""


def test_nothing_synchronises_and_the_tracer_is_off_between_windows(simulator, either):
    report = either.record(PROBED)
    synchronisations, tracing = strict_json(report.process.stdout)
    assert synchronisations == 0
    assert all(tracing[:6])
    recorded = torchblame.load(either.out).steps.filter("recorded")["step"].to_list()
    assert_scheduled(recorded, 130)
    # A window starts at the end of the step before, and may run on until the next step's end.
    near = {step + shift for step in recorded for shift in (-1, 0, 1)}
    assert sum(tracing) >= len(recorded)
    assert {step for step in range(6, 130) if tracing[step]} <= near
    assert report["steps"]["median_ms"] == pytest.approx(report["steps"]["host_median_ms"], rel=0.3)


def test_no_device_leaves_the_tracer_alone_and_keeps_pace_and_memory(simulator, project):
    report = project.record(PROBED, "--no-device")
    assert strict_json(report.process.stdout) == [0, [False] * 130]
    assert report["memory"]["cuda:0"]["parameters_bytes"] == 512
