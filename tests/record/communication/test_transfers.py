"""The wrappers on `ProcessGroup` change nothing for the program."""

import pytest
import torch
from torch.distributed import ProcessGroup

from torchblame.record.communication.transfers import TransferWatch


class Subclass(ProcessGroup):
    """With no `send` of its own, pybind11 must not take the wrapper for one, again and again."""


def refusal():
    with pytest.raises(RuntimeError) as error:
        Subclass(0, 2).send([torch.ones(1)], 1, 0)
    return error.type, str(error.value), [entry.name for entry in error.traceback]


def test_an_error_reads_the_same_and_torch_is_left_as_it_was():
    methods, plain = dict(vars(ProcessGroup)), refusal()
    watch = TransferWatch(lambda action: action, lambda channel, call: None, stacks=True)
    try:
        assert vars(ProcessGroup)["send"] is not methods["send"]
        assert refusal() == plain
    finally:
        watch.remove()
    assert dict(vars(ProcessGroup)) == methods
    assert refusal() == plain
