"""Padding is counted on the host, without an operator and without the program's code."""

from collections import UserDict

import pytest
import torch
from torch.overrides import TorchFunctionMode

from torchblame.record.program.padding import Padding, padding_of

MASK = (torch.arange(32) < torch.tensor([[4], [10], [6]])).long()
IDS = torch.arange(1, 33) * MASK + 99 * (1 - MASK)


class Touchy(UserDict):
    def __getitem__(self, key):
        raise AssertionError("the program's code ran")

    items = __iter__ = __getitem__


class Forbidding(TorchFunctionMode):
    def __torch_function__(self, *args, **kwargs):
        raise AssertionError("the program's mode ran")


@pytest.mark.parametrize(
    "batch",
    [
        IDS,
        (torch.zeros(3, 32), IDS.int(), torch.zeros(3, dtype=torch.int64)),
        {"input_ids": torch.ones_like(IDS), "attention_mask": MASK.flip(1).bool()},
        Touchy(attention_mask=MASK),
    ],
    ids=["ids", "tuple", "left-padded", "encoding"],
)
def test_by_the_mask_or_by_the_rows_endings(batch):
    with Forbidding():
        assert padding_of(batch) == Padding(rows=3, width=32, longest=10, tokens=20)


@pytest.mark.parametrize(
    "batch",
    [None, "text", IDS.float(), IDS.to("meta"), IDS.repeat(1, 2)[:, ::2], IDS[:0], IDS.to_sparse()],
    ids=["none", "text", "floats", "elsewhere", "strided", "empty", "sparse"],
)
def test_what_is_no_plain_batch_of_ids_is_not_read(batch):
    assert padding_of(batch) is None
