"""Rates, limits and MFU, on literal recordings and traces, and on real ones."""

import pytest
from kineto_events import call, event, kernel, launch, op, step, write
from scenes import BACKWARD, Scene
from screen_text import as_text

import torchblame
from torchblame.analysis.roofline.peaks import GivenPeak, peak_of
from torchblame.cli._peaks import given_peak
from torchblame.errors import TorchblameError
from torchblame.report.terminal.console import render
from torchblame.report.terminal.screen import sections

H100 = "NVIDIA H100 80GB HBM3"
SQUARE = {"shapes": "[[1000,1000],[1000,1000]]", "dtypes": '["float32","float32"]'}
PRODUCT = 2 * 4096**3


def by(frame, key):
    return {row[key]: row for row in frame.to_dicts()}


def three_steps():
    """Each 100 ms. Only the first has shapes, and the product is slower in the others."""
    scene = Scene()
    for number in range(3):
        start, inputs = number * 100, {} if number else SQUARE
        scene.step(start, start + 100)
        scene.op("aten::mm", start, start + 20 + number, "1 @ 2 @fc 3", makes=number, **inputs)
        scene.op("aten::add", start + 30, start + 34, "1 @ 4", **inputs)
        scene.op("aten::sort", start + 35, start + 40, "1 @ 4", **inputs)
        scene.node("MmBackward0", start + 50, start + 91, f"5 {BACKWARD}", seq=number)
        scene.op("aten::mm", start + 50.5, start + 90.5, f"5 {BACKWARD}", **inputs)
    return scene


def test_lines_and_modules_have_the_rates_of_the_calls_with_shapes():
    roofline = three_steps().run().roofline.with_peak(GivenPeak.checked(0.2, 10))
    product, added = map(by(roofline.lines, "line").get, (3, 4))
    assert (product["flops"], product["bytes"]) == (3 * 4e9, 3 * 24e6)
    assert product["flops_per_s"] == pytest.approx(4e9 / 60e-3)
    assert (product["limited_by"], product["share_of_peak"]) == ("compute", pytest.approx(1 / 3))
    assert (added["bytes_per_s"], added["uncounted_ms"]) == pytest.approx((3e9, 15))
    assert (added["limited_by"], added["share_of_peak"]) == ("memory", pytest.approx(0.3))
    modules = by(roofline.modules, "path")
    assert modules["fc"]["flops"] == product["flops"]
    assert modules[""]["share_of_peak"] == pytest.approx((20 + 1.2) / 64)
    assert (roofline.model_flops, roofline.mfu) == pytest.approx((12e9, 0.2))


def test_without_a_peak_only_the_clear_limits_are_named():
    scene = three_steps()
    scene.op("aten::mm", 95, 96, "6", **SQUARE | {"shapes": "[[50,50],[50,50]]"})
    roofline = scene.run().roofline
    assert dict(roofline.lines["line", "limited_by"].rows()) == {3: "compute", 4: "memory", 6: None}
    assert (roofline.mfu, roofline.lines["share_of_peak"].count()) == (None, 0)


def test_a_sparse_tensors_shape_is_not_its_work():
    scene = three_steps()
    scene.op("aten::add_", 95, 97, "6", **SQUARE)
    scene.op("aten::_values", 96, 96.5, "6")
    assert by(scene.run().ops, "name")["aten::add_"]["bytes"] is None


def test_a_devices_work_has_no_rate_without_its_kernels():
    scene = three_steps()
    scene.meta.devices = {"cuda:0": H100}
    run = scene.run()
    assert run.ops["flops_per_s"].count() == run.roofline.lines["flops_per_s"].count() == 0
    assert run.roofline.mfu == pytest.approx(4e9 / 0.1 / 67e12)


def shaped(name, start, dims, dtype="c10::BFloat16"):
    args = {"Input Dims": dims, "Input type": [dtype] * len(dims)}
    return event("cpu_op", name, start, 20, args=args)


def product(number, name="gemm", dtype="c10::BFloat16", device=0):
    """Of 200 µs."""
    start = 100 * number
    return [
        shaped("aten::mm", start, [[4096, 4096]] * 2, dtype),
        launch(number, start + 5),
        kernel(name, number, 200 * number, 200, device=device),
    ]


@pytest.fixture
def load(tmp_path):
    def load(events, **options):
        devices = [{"id": number, "name": H100} for number in (0, 1)]
        events = [step(1, 0, 1000), call("train.py(1): main", 0, 1000), *events]
        path = write(tmp_path / "trace.json", events, deviceProperties=devices)
        return torchblame.load(path, **options)

    return load


def test_a_gpus_peak_comes_from_its_name_and_the_dtype(load):
    run = load(product(1))
    [line] = run.roofline.lines.to_dicts()
    assert line["share_of_peak"] == pytest.approx(PRODUCT / 200e-6 / 989e12)
    assert run.roofline.mfu == pytest.approx(PRODUCT / 1e-3 / 989e12)
    assert "MFU 13.9%: 137 TFLOP/s of 989 TFLOP/s in bfloat16" in as_text(run)
    given = load(product(1), peak_tflops={"bfloat16": 800}).roofline
    assert (given.mfu, given.peak.bytes_per_s) == pytest.approx((PRODUCT / 800e9, 3350e9))


def test_a_kernels_name_says_that_float32_ran_as_tf32(load):
    run = load([*product(1, "sm90_xmma_gemm_f32f32_tf32f32", "float"), *product(2, dtype="float")])
    shares = dict(run.roofline.ops["dtype", "share_of_peak"].rows())
    rate = PRODUCT / 200e-6
    assert shares == pytest.approx({"tf32": rate / 495e12, "float32": rate / 67e12})
    assert "MFU 233%: 275 TFLOP/s of 118 TFLOP/s in float32 and tf32" in as_text(run)


def test_mfu_is_of_each_of_a_processs_devices(load):
    run = load([*product(1), *product(2, device=1)])
    assert run.roofline.mfu == pytest.approx(PRODUCT / 1e-3 / 989e12)


def test_products_that_have_no_count_leave_no_mfu(load):
    graph = [launch(9, 500, name="cudaGraphLaunch"), kernel("nvjet_tst_128x64", 9, 600, 100)]
    roofline = load([*product(1), *graph]).roofline
    assert (roofline.mfu, roofline.model_flops) == (None, None)
    assert roofline.lines["total_ms", "uncounted_ms"].row(0) == pytest.approx((0.2, 0.1))


def test_the_hosts_work_and_transfers_stay_off_the_gpus_roofline(load):
    sent = [
        shaped("aten::copy_", 300, [[1000], [1000]]),
        launch(5, 305, name="cudaMemcpyAsync"),
        kernel("Memcpy HtoD (Pageable -> Device)", 5, 500, 10, cat="gpu_memcpy"),
    ]
    on_host = [shaped("aten::mm", 400, [[8, 8]] * 2), shaped("aten::exp", 500, [[1000]])]
    run = load([*product(1), *sent, *on_host, op("aten::empty", 600, 5)])
    assert run.roofline.ops["name", "flops"].rows() == [("aten::mm", PRODUCT)]
    ops = by(run.ops, "name")
    assert ops["aten::mm"]["flops_per_s"] == pytest.approx(PRODUCT / 200e-6)
    assert ops["aten::exp"]["bytes_per_s"] == pytest.approx(4000 / 20e-6)
    assert (ops["aten::empty"]["flops"], ops["aten::empty"]["bytes"]) == (None, None)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("Tesla V100-SXM2-32GB", 125),
        ("NVIDIA H200 NVL", 835),
        ("AMD Instinct MI300X", 1307),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA GB200", None),
    ],
)
def test_only_the_very_model_has_a_peak(name, tflops):
    peak = peak_of(name)
    assert (peak and peak.of("float16") / 1e12) == tflops


@pytest.mark.parametrize("tflops", ["fast", "0", "-1", "nan", "inf", "3e14", "half=3", "tf32="])
def test_a_peak_that_makes_no_sense_is_refused(tflops):
    with pytest.raises(TorchblameError) as caught:
        given_peak([tflops], None)
    assert caught.value.id == "bad-peak"


def test_h100_attention_is_over_the_kernel_of_its_child(corpus):
    run = torchblame.load(corpus / "h100_bert_stack_memory")
    attention = by(run.ops, "name")["aten::_scaled_dot_product_flash_attention"]
    kernels_ms = sum(ms for name, _, ms in run.kernels.rows() if "flash_fwd" in name)
    assert attention["flops"] == 4 * 4 * 8 * 141**2 * 64
    assert attention["flops_per_s"] == pytest.approx(attention["flops"] / kernels_ms * 1e3)
    assert "aten::addmm  bfloat16" in render(sections(run, with_roofline=True), 100)


PROGRAM = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

convolution, linear = nn.Conv2d(4, 8, 3, padding=1, groups=2), nn.Linear(16, 16)
optimizer = torch.optim.SGD([*convolution.parameters(), *linear.parameters()], lr=0.01)
for step in range(8):
    x = convolution(torch.ones(2, 4, 16, 16))
    x = checkpoint(linear, x, use_reentrant=True)
    F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
    optimizer.step()
"""


@pytest.mark.preloaded
def test_a_recording_needs_no_flag(either):
    either.record(PROGRAM)
    report = either.report("--peak-tflops", "0.1")
    steps, ops = report["steps"]["recorded"], {op["name"]: op for op in report["ops"]}
    convolution, linear = 2 * 2 * 256 * 8 * 2 * 9, 2 * 256 * 16 * 16
    attention = 2 * 2 * 8 * 16**2 * 16
    expected = {
        "aten::convolution": convolution,
        "aten::convolution_backward": convolution,
        "aten::addmm": 2 * linear,
        "aten::mm": 2 * linear,
        "aten::_scaled_dot_product_flash_attention_for_cpu": attention,
        "aten::_scaled_dot_product_flash_attention_for_cpu_backward": 2.5 * attention,
    }
    assert {name: ops[name]["flops"] / steps for name in expected} == expected
    assert ops["aten::mm"]["bytes"] / steps == 2 * 4 * (2 * 256 * 16 + 16 * 16)
    roofline, model = report["roofline"], 2 * convolution + 3 * linear + 3 * attention
    assert roofline["model_flops"] == pytest.approx(steps * model)
    assert roofline["mfu"] == pytest.approx(model / report["steps"]["mean_ms"] * 1e3 / 0.1e12)
    modules = {module["root"]: module["flops"] / steps for module in roofline["modules"]}
    assert modules["Conv2d"] == pytest.approx(2 * convolution, rel=0.05)
