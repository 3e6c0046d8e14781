import json

import polars as pl
import pytest
import torch
from scenes import Scene
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from torchblame.analysis.model.flops import call_flops, op_flops

COLUMNS = {
    "thread": pl.Int64,
    "start_ns": pl.Int64,
    "dur_ns": pl.Int64,
    "name": pl.String,
    "shapes": pl.String,
    "values": pl.String,
}


def table(rows):
    return pl.DataFrame(rows, schema=COLUMNS, orient="row")


def traced(work):
    """The operators that `work` really runs, nested ones included, with their counts."""
    with torch.autograd.profiler.profile(record_shapes=True) as profiler:
        work()
    ops = table(
        [
            (
                event.thread,
                round(event.time_range.start * 1000),
                round(event.time_range.elapsed_us() * 1000),
                event.name,
                json.dumps(event.input_shapes),
                json.dumps(event.concrete_inputs),
            )
            for event in profiler.function_events
        ]
    )
    ops = ops.with_columns(op_flops(ops)).drop_nulls("flops")
    return dict(ops.group_by("name").agg(pl.col("flops").sum()).iter_rows())


def training(layer, *shape, input_grad=True):
    source = torch.randn(*shape, requires_grad=input_grad)
    return lambda: layer(source).sum().backward()


@pytest.mark.parametrize(
    "work",
    [
        training(nn.Linear(7, 5), 3, 2, 7),
        training(nn.Linear(7, 5, bias=False), 3, 7, input_grad=False),
        training(lambda x: torch.einsum("bij,bkj->bik", x, x), 3, 40, 50),
        training(lambda x: torch.baddbmm(x, x, x), 3, 4, 4),
        training(nn.Conv1d(4, 6, 3, dilation=2), 2, 4, 19),
        training(nn.Conv2d(4, 6, (3, 5), stride=(2, 3), padding=(1, 2)), 2, 4, 17, 20),
        training(nn.Conv2d(4, 6, 3, padding="same"), 4, 9, 9, input_grad=False),
        training(nn.Conv3d(2, 3, 2, stride=2), 1, 2, 6, 7, 8),
        training(nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1), 2, 4, 9, 9),
    ],
)
def test_agrees_with_torchs_own_counter(work):
    with FlopCounterMode(display=False) as counter:
        work()
    assert sum(traced(work).values()) == counter.get_total_flops() > 0


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("input_grad", [True, False])
def test_convolution_backward_is_one_forward_for_each_gradient(layer, groups, input_grad):
    convolution = layer(8, 12, 3, padding=1, groups=groups)
    flops = traced(training(convolution, 2, 8, 10, 10, input_grad=input_grad))
    forward = 2 * 2 * 10 * 10 * 12 * (8 // groups) * 3 * 3
    assert flops == {
        "aten::convolution": forward,
        "aten::convolution_backward": forward * (2 if input_grad else 1),
    }


def test_fused_attention_counts_on_the_cpu():
    flops = traced(training(lambda x: F.scaled_dot_product_attention(x, x, x), 2, 3, 16, 8))
    forward = 4 * 2 * 3 * 16**2 * 8
    assert flops == {
        "aten::_scaled_dot_product_flash_attention_for_cpu": forward,
        "aten::_scaled_dot_product_flash_attention_for_cpu_backward": forward * 5 // 2,
    }


def test_nested_matmuls_count_once():
    batch, matrix, vector = torch.ones(2, 3, 3), torch.ones(3, 3), torch.ones(3)
    assert traced(lambda: matrix @ vector) == {"aten::mv": 18}
    assert traced(lambda: torch.addbmm(matrix, batch, batch)) == {"aten::addbmm": 108}
    assert sum(traced(lambda: torch.vmap(torch.mm)(batch, batch)).values()) == 108
    with torch.autocast("cpu"):
        assert traced(lambda: torch.mm(matrix, matrix)) == {"aten::mm": 54}


def test_calls_on_other_threads_or_back_to_back_are_not_nested():
    shapes = "[[2, 3], [3, 4]]"
    ops = table(
        [
            (1, 10, 10, "aten::mm", shapes, None),
            (2, 2, 3, "aten::mm", shapes, None),
            (1, 0, 10, "aten::mm", shapes, None),
            (1, 30, 10, "aten::relu", "[[2, 4]]", None),
        ]
    )
    assert op_flops(ops).to_list() == [48, 48, 48, None]
    assert op_flops(ops.clear()).to_list() == []


@pytest.mark.parametrize(
    ("name", "shapes", "values"),
    [
        ("aten::softmax", "[[4, 4]]", "[]"),
        ("aten::mm", None, None),
        ("aten::mm", "[[], []]", None),
        ("aten::mm", "[[2, 3], [4, 5]]", None),
        ("aten::mm", '[["a", 3], [3, 5]]', None),
        ("aten::mm", "[[2, 3], [3,", None),
        ("aten::mm", f"[[{10**12}, {10**12}], [{10**12}, 1]]", None),
        # Traces from before 2023 have no stride or padding.
        ("aten::convolution", "[[32, 3, 224, 224], [64, 3, 7, 7], []]", None),
        ("aten::convolution", "[[1, 1, 4], [1, 1, 2]]", "[0, 0, 0, [0], [0], [1], false]"),
    ],
)
def test_what_the_inputs_do_not_determine_is_unknown(name, shapes, values):
    assert call_flops(name, shapes, values) is None


SHAPES = """
import torch
from torch import nn
from torch.nn import functional as F

convolution, linear = nn.Conv2d(4, 8, 3, padding=1, groups=2), nn.Linear(16, 16)
optimizer = torch.optim.SGD([*convolution.parameters(), *linear.parameters()], lr=0.01)
for step in range(8):
    x = linear(convolution(torch.ones(2, 4, 16, 16)))
    F.scaled_dot_product_attention(x, x, x).sum().backward()
    optimizer.step()
"""


def test_a_recording_with_shapes_reports_counts_and_rates(either):
    report = either.record(SHAPES, "--shapes")
    per_step = {op["name"]: op["flops"] / 5 for op in report["ops"] if op["flops"] is not None}
    convolution, linear = 2 * 2 * 256 * 8 * 2 * 9, 2 * 256 * 16 * 16
    attention = 4 * 2 * 8 * 16**2 * 16
    assert per_step == {
        "aten::convolution": convolution,
        "aten::convolution_backward": convolution,
        "aten::addmm": linear,
        "aten::mm": 2 * linear,
        "aten::_scaled_dot_product_flash_attention_for_cpu": attention,
        "aten::_scaled_dot_product_flash_attention_for_cpu_backward": 2.5 * attention,
    }
    matmul = report.named("ops", "aten::mm")
    assert matmul["flops_per_s"] == pytest.approx(
        matmul["flops"] / matmul["total_ms"] * 1e3, rel=0.05
    )


def test_the_rate_is_of_the_calls_that_have_a_count():
    scene = Scene(shapes=True)
    scene.op("aten::mm", 0, 2, "1", shapes="[[10,10],[10,10]]")
    scene.op("aten::mm", 2, 9, "1")
    scene.op("aten::add", 9, 10, "2", shapes="[[10],[10]]")
    scene.step(0, 10)
    rates = dict(scene.run().ops.select("name", "flops_per_s").iter_rows())
    assert rates == {"aten::mm": pytest.approx(2000 / 2e-3), "aten::add": None}
    scene.meta.devices = {"cuda:0": "A100"}  # whose kernels were not captured
    assert scene.run().ops["flops_per_s"].to_list() == [None, None]
