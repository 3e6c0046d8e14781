"""FLOPs and bytes of the operators that torch really runs, against its own counter and sizes."""

import json
from collections import Counter
from math import isnan

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from torchblame.analysis.roofline.formulas import KIND_OF, MATRIX_KINDS, call_work
from torchblame.analysis.roofline.holders import find_holders
from torchblame.store.dtypes import tensor_dtype


def traced(work):
    """The name and the `Work` of each call that holds a count."""
    with torch.autograd.profiler.profile(record_shapes=True) as profiler:
        work()
    calls = []

    def walk(event, parent):
        calls.append((event, parent))
        row = len(calls) - 1
        for child in event.children:
            walk(child, row)

    for event in profiler.kineto_results.experimental_event_tree():
        walk(event, -1)
    names = sorted({event.name for event, _ in calls})
    ids = np.array([names.index(event.name) for event, _ in calls])
    holders = find_holders(np.array([parent for _, parent in calls]), ids, pl.Series(names))
    inputs = {event.correlation_id(): event for event in profiler.kineto_results.events()}
    found = []
    for row in np.unique(holders[holders >= 0]):
        call = inputs[calls[row][0].correlation_id]
        lists = call.shapes(), call.concrete_inputs(), [*map(tensor_dtype, call.dtypes())]
        found.append((call.name(), call_work(call.name(), *map(json.dumps, lists))))
    return found


def products(work):
    flops = Counter()
    for name, done in traced(work):
        if KIND_OF[name] in MATRIX_KINDS:
            flops[name] += done.flops
    return flops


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
        training(nn.TransformerEncoderLayer(16, 2, 32), 5, 3, 16),
    ],
)
def test_agrees_with_torchs_own_counter(work):
    with FlopCounterMode(display=False) as counter:
        work()
    assert products(work).total() == counter.get_total_flops() > 0


def test_a_fused_recurrent_layer_counts_as_its_products_would(monkeypatch):
    layer, source = nn.LSTM(6, 10, 2, bidirectional=True), torch.ones(7, 3, 6)
    with monkeypatch.context() as patch, FlopCounterMode(display=False) as counter:
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        layer(source)
    assert products(lambda: layer(source)).total() == counter.get_total_flops()
    values = [None] * 6 + [2, 10, 0, 2, False, None, True, True]
    shapes = json.dumps([[7, 3, 6]] + [[]] * 15)
    on_cudnn = call_work("aten::_cudnn_rnn", shapes, json.dumps(values), None)
    assert on_cudnn.flops == counter.get_total_flops()


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("input_grad", [True, False])
def test_convolution_backward_is_one_forward_for_each_gradient(layer, groups, input_grad):
    convolution = layer(8, 12, 3, padding=1, groups=groups)
    flops = products(training(convolution, 2, 8, 10, 10, input_grad=input_grad))
    forward = 2 * 2 * 10 * 10 * 12 * (8 // groups) * 3 * 3
    assert flops == {
        "aten::convolution": forward,
        "aten::convolution_backward": forward * (2 if input_grad else 1),
    }


@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_counts_half_if_causal(causal):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=causal)

    shapes, part = [(2, 3, 16, 8)] * 4, 0.5 if causal else 1
    name = "aten::_scaled_dot_product_flash_attention_for_cpu"
    assert products(training(attend, *shapes[0])) == {
        name: sdpa_flop_count(*shapes[1:]) * part,
        f"{name}_backward": sdpa_backward_flop_count(*shapes) * part,
    }


def attention_flops(name, queries=16, keys=16, **options):
    """With the inputs where torch's own schema has them: 2 sequences, 3 heads of 8."""
    arguments = getattr(torch.ops.aten, name.removeprefix("aten::")).default._schema.arguments
    lengths = {"query": queries, "key": keys, "value": keys}
    heads_first = "scaled_dot_product" in name or "cudnn" in name
    shapes = [
        [] if not (n := lengths.get(a.name)) else [2, 3, n, 8] if heads_first else [2, n, 3, 8]
        for a in arguments
    ]
    values = [options.get(argument.name) for argument in arguments]
    return call_work(name, json.dumps(shapes), json.dumps(values), None).flops


@pytest.mark.parametrize(
    "name", [n for n, kind in KIND_OF.items() if kind == "attention" and n.startswith("aten::")]
)
def test_every_fused_attention_is_read_as_torch_declares_it(name):
    whole = 4 * 2 * 3 * 16**2 * 8 * (2.5 if "backward" in name else 1)
    assert attention_flops(name, is_causal=False, custom_mask_type=0) == whole
    assert attention_flops(name, is_causal=True, custom_mask_type=1) == whole / 2


@pytest.mark.parametrize(
    ("name", "queries", "keys", "left", "diagonal"),
    [
        ("_scaled_dot_product_flash_attention", 300, 1000, None, 0),
        ("_scaled_dot_product_flash_attention", 1000, 300, None, 0),
        ("_flash_attention_forward", 1, 1000, None, 999),
        ("_flash_attention_forward", 300, 1000, -1, 700),
        ("_flash_attention_forward", 1000, 1000, 200, 0),
    ],
)
def test_attention_counts_the_pairs_that_its_mask_keeps(name, queries, keys, left, diagonal):
    kept = torch.ones(queries, keys).tril(diagonal)
    kept = kept.triu(diagonal - left) if (left or 0) > 0 else kept
    flops = attention_flops(f"aten::{name}", queries, keys, is_causal=True, window_size_left=left)
    assert flops == pytest.approx(4 * 2 * 3 * 8 * kept.sum().item(), rel=0.01)


def test_nested_products_count_once():
    batch, matrix, vector = torch.ones(2, 3, 3), torch.ones(3, 3), torch.ones(3)
    assert products(lambda: matrix @ vector) == {"aten::mv": 18}
    assert products(lambda: torch.addbmm(matrix, batch, batch)) == {"aten::addbmm": 108}
    assert products(lambda: torch.vmap(torch.mm)(batch, batch)).total() == 108


def test_under_autocast_a_product_is_of_the_narrow_type_and_its_casts_are_apart():
    matrix = torch.ones(3, 3)
    with torch.autocast("cpu"):
        found = [(name, *work[:3]) for name, work in traced(lambda: torch.mm(matrix, matrix))]
    assert found == [("aten::copy_", 0, 54, "bfloat16")] * 2 + [("aten::mm", 54, 54, "bfloat16")]


WIDE, ROW, IMAGE = torch.ones(6, 10), torch.ones(10), torch.ones(2, 4, 9, 9)
INDICES = torch.zeros(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (torch.mm, (WIDE, WIDE.T)),
        (torch.addmm, (ROW, WIDE.T.double().float(), WIDE)),
        (torch.addbmm, (torch.ones(9, 9), IMAGE[0], IMAGE[0])),
        (torch.dot, (ROW, ROW)),
        (lambda *x: F.conv2d(*x, stride=2, groups=2), (IMAGE, torch.ones(10, 2, 3, 3), ROW)),
        (
            lambda *x: F.conv_transpose2d(*x, stride=2, output_padding=1, groups=2),
            (IMAGE, torch.ones(4, 5, 3, 3), ROW),
        ),
        (F.scaled_dot_product_attention, (IMAGE, IMAGE, IMAGE)),
        (torch.add, (WIDE, ROW)),
        (torch.add, (WIDE.half(), ROW)),
        (torch.mul, (ROW[:, None], ROW)),
        (lambda x: x * 2, (WIDE.bfloat16(),)),
        (lambda x, y: torch.mul(x, y, out=WIDE), (WIDE, ROW)),
        (torch.Tensor.mul_, (WIDE, ROW)),
        (torch.lt, (WIDE, ROW)),
        (torch.where, (WIDE.bool(), WIDE, ROW)),
        (torch.max, (WIDE, ROW)),
        (F.relu, (WIDE,)),
        (F.gelu, (WIDE.double(),)),
        (torch.sum, (WIDE,)),
        (lambda x: x.sum((0, -1)), (IMAGE,)),
        (lambda x: x.mean(1, keepdim=True), (WIDE,)),
        (lambda x: x.var(1), (WIDE,)),
        (lambda x: x.max(1), (WIDE,)),
        (lambda x: x.argmax(0), (WIDE,)),
        (lambda x: torch.linalg.vector_norm(x, dim=1), (WIDE,)),
        (lambda x, *rest: F.layer_norm(x, [10], *rest), (WIDE, ROW, ROW)),
        (lambda x: x.softmax(1), (WIDE,)),
        (torch.Tensor.half, (WIDE,)),
    ],
)
def test_bytes_are_those_of_the_inputs_and_the_results(function, inputs):
    result = function(*inputs)
    tensors = (*inputs, *(result if isinstance(result, tuple) else [result]))
    [(_, work)] = traced(lambda: function(*inputs))
    assert work.bytes == sum(tensor.nbytes for tensor in tensors)


def test_an_embedding_reads_only_its_rows():
    [(_, work)] = traced(lambda: F.embedding(INDICES, WIDE))
    assert work.bytes == INDICES.nbytes + 2 * 3 * ROW.nbytes


@pytest.mark.parametrize(
    "layer",
    [nn.LayerNorm(9), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.Softmax(1), nn.SiLU(), nn.ELU()],
)
def test_backward_reads_a_gradient_and_a_saved_tensor_and_writes_one(layer):
    [work] = [work for name, work in traced(training(layer, *IMAGE.shape)) if "backward" in name]
    assert work.bytes == pytest.approx(3 * IMAGE.nbytes, rel=0.01)
    assert IMAGE.numel() <= work.flops <= 12 * IMAGE.numel()


def test_without_dtypes_there_are_flops_but_no_bytes():
    for name, flops in (("aten::mm", 54), ("aten::add", 9), ("aten::sum", 9)):
        work = call_work(name, "[[3, 3], [3, 3]]", None, None)
        assert work.flops == flops
        assert isnan(work.bytes)


@pytest.mark.parametrize(
    ("name", "shapes", "values"),
    [
        ("aten::sort", "[[4, 4]]", "[]"),
        ("aten::mm", None, None),
        ("aten::mm", "[[], []]", None),
        ("aten::mm", "[[2, 3], [4, 5]]", None),
        ("aten::mm", '[["a", 3], [3, 5]]', None),
        ("aten::mm", "[[2, 3], [3,", None),
        ("aten::mm", f"[[{10**12}, {10**12}], [{10**12}, 1]]", None),
        ("aten::add", "[[2, 3], [4, 3]]", None),
        # Traces from before 2023 have no stride or padding, and don't say what is causal.
        ("aten::convolution", "[[32, 3, 224, 224], [64, 3, 7, 7], []]", None),
        ("aten::convolution", "[[1, 1, 4], [1, 1, 2]]", "[0, 0, 0, [0], [0], [1], false, [0], 1]"),
        ("aten::_scaled_dot_product_flash_attention", json.dumps([[1] * 4] * 3 + [[]] * 4), None),
        # Packed sequences, whose lengths are on the device.
        ("aten::_flash_attention_forward", json.dumps([[64, 2, 8]] * 3 + [[3]] * 2), None),
    ],
)
def test_what_the_inputs_do_not_determine_is_unknown(name, shapes, values):
    assert call_work(name, shapes, values, None) is None
