"""Live recordings of a host that runs ahead of its device, as literal tables in milliseconds."""

import polars as pl
import pytest
from scenes import LOOP, Scene, by_key, by_line, ns

from torchblame.analysis.device.budget import WAITING
from torchblame.analysis.device.limits import idle_per_step_ms, is_device_bound
from torchblame.analysis.device.pace import with_pace
from torchblame.store.schema import NONE, KernelKind, SpanKind
from torchblame.store.schema.pulse import StretchKind

KERNEL_LINE, ITEM_LINE, CHECKPOINT_LINE = 15, 20, 21
SGD = {"class": "SGD", "supports_fused": True, "foreach": None}


class Gpu:
    """Queues that run behind the host of a scene."""

    def __init__(self, scene):
        self.scene, self.free, self.calls = scene, {}, 0

    def launch(self, time, ms, stack=None, device=0, after=0, captured=True):
        start = max(time + 0.01, self.free.get(device, 0), after)
        self.free[device] = start + ms
        if captured:
            correlation = self.call(time, time + 0.01, "cudaLaunchKernel", stack)
            name, when = self.scene.name("work"), (ns(start), ns(ms))
            row = device, 7, KernelKind.KERNEL, name, *when, correlation, NONE
            self.scene.rows["kernels"].append(row)

    def call(self, start, end, name, stack=None):
        self.calls += 1
        row = LOOP, self.scene.name(name), ns(start), ns(end - start), self.calls
        self.scene.rows["launches"].append(row)
        if stack is not None:
            self.scene.rows["launch_sites"].append((ns(start), self.calls, self.scene.stack(stack)))
        return self.calls

    def item(self, time, stack, op="aten::item", captured=True):
        """Returns when the host goes on."""
        end = max(time + 0.01, *self.free.values())
        if captured:
            self.scene.op(op, time, end, stack)
            self.call(time, end, "cudaStreamSynchronize")
        return end

    def step(self, start, end, **flags):
        self.scene.step(start, end, **flags)
        for device, free in self.free.items():
            self.scene.rows["step_device"].append((ns(end), device, ns(max(free, end))))


def host_ahead(kernels=True, checkpoint_ms=0):
    """The host needs 0.5 ms a step, and waits in every 20th. A fifth of the steps are recorded."""
    scene = Scene(devices={"cuda:0": "GPU"})
    gpu, now = Gpu(scene), 0
    for step in range(100):
        start, recorded = now, 18 <= step % 25 < 23
        if step % 20 == 0 and step:
            now = gpu.item(now, ITEM_LINE, captured=recorded and kernels)
        now += checkpoint_ms * (step == 60)
        gpu.launch(now, 15, KERNEL_LINE, captured=recorded and kernels)
        if recorded:
            scene.op("aten::mm", now + 0.1, now + 0.4, 16, makes=step)
        now += 0.5
        flags = dict.fromkeys(["observed", "recorded"], int(recorded))
        gpu.step(start, now, device=int(recorded and kernels), **flags)
    return scene


def test_the_step_is_the_devices_pace():
    run = host_ahead().run()
    assert (run.summary.median_ms, run.summary.host_median_ms) == pytest.approx((15, 0.5))
    assert run.steps["total_ms"].max() == pytest.approx(15, abs=0.02)
    assert run.steps["host_ms"].max() > 280
    assert run.findings.is_empty()
    assert run.verdict.startswith("The GPU limits the step: it is busy 100%")
    assert f"Its costliest line is train.py:{run.lines['line'][0]} (100%)." in run.verdict
    assert idle_per_step_ms(run) == pytest.approx(0, abs=0.01)


def test_a_launch_outside_operators_is_on_its_line_and_ranked_first():
    run = host_ahead().run()
    assert by_line(run, "device_ms") == {KERNEL_LINE: 15 * run.summary.recorded}
    assert run.lines["line"][0] == KERNEL_LINE
    assert run.device.syncs["line"].to_list() == [ITEM_LINE]


def test_a_launch_before_forward_is_not_in_it_though_the_next_sample_is():
    scene = Scene(devices={"cuda:0": "GPU"})
    gpu = Gpu(scene)
    gpu.launch(0.2, 10, KERNEL_LINE)
    scene.sample(0.6, "16 @ 3")
    gpu.launch(0.7, 4, "16 @ 3")
    scene.op("aten::mm", 0.8, 0.9, "16 @ 4", makes=0)
    gpu.step(0, 1, device=1)
    assert by_key(scene.run().phases, "name", "device_ms") == {"other": 10, "forward": 4}


def test_waiting_goes_to_the_phase_that_is_waited_for():
    scene = Scene(devices={"cuda:0": "GPU"})
    gpu, now = Gpu(scene), 0
    for step in range(3):
        scene.span("Data", now, now + 2, SpanKind.FETCH, 10)
        scene.op("aten::mm", now + 2, now + 3, 11, makes=step)
        gpu.launch(now + 2, 1)
        scene.node("MmBackward0", now + 3, now + 4, 12, seq=step)
        gpu.launch(now + 3, 30)
        scene.span("Optimizer.step#SGD.step", now + 4, now + 5)
        gpu.launch(now + 4, 4)
        end = gpu.item(now + 5, ITEM_LINE)
        gpu.step(now, end, device=1)
        now = end
    phases = by_key(scene.run().phases, "name", "total_ms")
    expected = {"data": 2, "forward": 1, "backward": 30, "optimizer": 4}
    assert phases == pytest.approx({name: 3 * ms for name, ms in expected.items()}, abs=0.05)


def test_host_work_that_the_device_hides_is_in_no_phase():
    run = host_ahead().run()
    phases = by_key(run.phases, "name", "total_ms")
    assert phases == pytest.approx({"other": 15 * run.summary.recorded}, abs=0.02)


def test_a_host_that_limits_the_step_keeps_its_phases():
    scene = Scene(devices={"cuda:0": "GPU"})
    gpu = Gpu(scene)
    scene.op("aten::mm", 0, 1, 11, makes=0)
    gpu.launch(0, 5)
    scene.span("Data", 1, 4, SpanKind.FETCH, 10)
    scene.python(gpu.item(4, ITEM_LINE), 20, 21)
    gpu.step(0, 20, device=1)
    phases = by_key(scene.run().phases, "name", "total_ms")
    assert phases == {"forward": 1 + 1.01, "data": 3, "other": 14.99}


def test_phases_add_up_to_the_pace_while_the_host_is_ahead():
    run = host_ahead().run()
    steps = run.step_phases.group_by("step").agg(pl.sum("total_ms"))
    assert steps["total_ms"].to_list() == pytest.approx([15] * run.summary.recorded, abs=0.02)


def test_without_kernels_the_verdict_rests_on_the_pace():
    run = host_ahead(kernels=False).run()
    assert (run.device, run.summary.median_ms, is_device_bound(run)) == (None, 15, True)
    assert run.verdict.startswith("The GPU limits the step: it is still behind the host 100%")
    assert run.findings.is_empty()


@pytest.mark.parametrize(
    ("meta", "named"),
    [
        ({"devices": {"cuda:0": "GPU"}}, "the GPU's"),
        ({"devices": {"mps": ""}}, "the MPS device's"),
        ({"optimizers": [SGD | {"device": "xpu"}]}, "the XPU device's"),
    ],
)
def test_with_neither_kernels_nor_a_backlog_the_verdict_does_not_know(meta, named):
    scene = Scene(**meta)
    for start in (0, 20, 40):
        scene.op("aten::item", start, start + 19, ITEM_LINE)
        scene.step(start, start + 20)
    verdict = scene.run().verdict
    assert verdict.startswith(f"It is not known what limits the step: {named} kernels")
    assert "train.py" not in verdict


@pytest.mark.parametrize("second_ms", [0.01, 10])
def test_devices_that_take_turns_are_not_waiting_for_the_host(second_ms):
    scene = Scene(devices={"cuda:0": "GPU", "cuda:1": "GPU"})
    gpu = Gpu(scene)
    for step in range(4):
        gpu.launch(step, 10, 5, after=gpu.free.get(1, 0))
        gpu.launch(step + 0.5, second_ms, 6, device=1, after=gpu.free[0])
        gpu.step(step, step + 1, device=1)
    run = scene.run()
    assert (run.device.bound, run.summary.median_ms) == ("device", pytest.approx(10 + second_ms))
    assert by_key(run.device.devices, "device", "busy_ms") == {
        "cuda:0": 40,
        "cuda:1": 4 * second_ms,
    }


@pytest.mark.parametrize(
    ("stack", "op", "advice"),
    [
        ("20 torch/amp/grad_scaler.py:355:_maybe_opt_step", "aten::item", "`fused=True`"),
        ("20 transformers/trainer.py:9:train", "aten::is_nonzero", "logging_nan_inf_filter=False"),
        ("20 transformers/trainer.py:9:log", "aten::item", "only every 100th step"),
    ],
)
def test_a_sync_saves_the_host_work_that_it_exposes(stack, op, advice):
    scene = Scene(devices={"cuda:0": "GPU"})
    gpu, now = Gpu(scene), 0
    for _ in range(3):
        start = now
        scene.op("aten::stack", now, now + 6, 10)
        gpu.launch(now + 6, 20, 11)
        now = gpu.item(now + 6.1, stack, op)
        gpu.launch(now, 0.01, 21)
        now += 0.1
        gpu.step(start, now, device=1)
    [finding] = scene.run().findings.filter(id="host-sync").to_dicts()
    assert finding["saving_ms"] == pytest.approx(6, rel=0.05)
    assert advice in finding["fix"]


def test_steps_with_no_mark_share_the_time_or_keep_the_hosts():
    steps = pl.DataFrame({"start_ns": [0, 1, 2, 3, 4, 5], "end_ns": [1, 2, 3, 4, 5, 6]})
    marks = pl.DataFrame({"time_ns": [2, 2, 5], "device": [0, 1, 0], "done_ns": [3, 20, 50]})
    assert with_pace(steps, marks).select("begin_ns", "finish_ns", "paced").rows() == [
        (0, 1, False),
        (1, 20, True),
        (20, 30, True),
        (30, 40, True),
        (40, 50, True),
        (5, 6, False),
    ]


def with_pulse(scene, checkpoint_ms=0):
    """The budget, from a pulse that sees each step that waits as long."""

    def stretch(kind, steps, lines):
        number, (first, last) = len(scene.rows["stretches"]), (steps[0], steps[-1])
        usual = ns(0.5) if kind == StretchKind.LONG else NONE
        times = first[3], last[4], sum(step[4] - step[3] for step in steps), usual
        row = number, kind, "train", LOOP, first[1], last[1], len(steps), *times
        scene.rows["stretches"].append(row)
        for line, ms in lines.items():
            scene.rows["pulse_counts"].append((number, LOOP, scene.stack(line), ns(ms), 1, 1))

    steps = scene.rows["steps"]
    stretch(StretchKind.USUAL, [step for step in steps if step[1] % 20 or not step[1]], {16: 48})
    for step in steps[20::20]:
        saved = checkpoint_ms * (step[1] == 60)
        waited = (step[4] - step[3]) / 1e6 - saved
        stretch(StretchKind.LONG, [step], {ITEM_LINE: waited, CHECKPOINT_LINE: saved})
    scene.meta.end_ns = steps[-1][4]
    return scene.run().budget


@pytest.mark.parametrize(("kernels", "work"), [(True, KERNEL_LINE), (False, WAITING)])
def test_in_the_budget_waiting_goes_to_the_work_waited_for(kernels, work):
    budget = with_pulse(host_ahead(kernels=kernels))
    top = budget.lines.row(0, named=True)
    assert (top["line"] or top["function"], top["total_ms"]) == (
        work,
        pytest.approx(1500, rel=0.05),
    )
    assert budget.parts.rows() == [("train", pytest.approx(1500, abs=1))]
    assert budget.long_steps.is_empty()


def test_another_stages_item_is_a_wait_and_its_model_is_not():
    scene = host_ahead()
    scene.texts["train.py"] = "total += model(x).sum().item()\nreturn layer(x)\nsave()\n"
    start, end = 1600, 1900
    scene.step(start, end, "validate", "batch", observed=0, recorded=0)
    times = ns(start), ns(end), ns(end - start), NONE
    scene.rows["stretches"].append((0, StretchKind.USUAL, "validate", LOOP, 0, 0, 1, *times))
    for stack, ms in {"1": 200, "1 @layer": 30, "1 2": 50, "3": 20}.items():
        scene.rows["pulse_counts"].append((0, LOOP, scene.stack(stack), ns(ms), 1, 1))
    lines = scene.run().budget.lines.select("line", "function", "total_ms").rows()
    found = {line or function: round(ms) for line, function, ms in lines}
    assert found[WAITING] >= 200
    assert (found[1], found[2], found[3]) == (30, 50, 20)


def test_a_long_step_that_is_no_wait_stays_in_the_budget():
    budget = with_pulse(host_ahead(checkpoint_ms=200), checkpoint_ms=200)
    assert budget.long_steps.select("step", "usual_ms").rows() == [(60, 15)]
    lines = by_key(budget.lines, "line", "total_ms")
    assert (lines[KERNEL_LINE], lines[CHECKPOINT_LINE]) == pytest.approx((1500, 200), rel=0.05)
