"""Finding the program's models and tensors neither runs its code nor keeps its objects alive."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from torchblame.record.program.module_names import ModuleNames
from torchblame.record.program.objects import gradient_of, storages_of
from torchblame.record.program.reach import reachable
from torchblame.record.rows import Rows


class Agent:
    __slots__ = ("parts",)


def path_of(module):
    rows = Rows()
    number = ModuleNames(rows).id_of(module)
    return next(row[1:3] for row in rows.take("modules") if row[0] == number)


def test_a_layer_gets_its_path_in_a_root_that_is_never_called_even_when_frozen():
    agent = Agent()
    agent.parts = {"nets": [nn.ModuleDict({"actor": nn.Sequential(nn.ReLU(), nn.Linear(1, 1))})]}
    gc.freeze()
    try:
        assert path_of(agent.parts["nets"][0]["actor"][1]) == ("ModuleDict", "actor.1")
    finally:
        gc.unfreeze()


def test_a_model_is_found_beside_a_large_dataset():
    samples = [[index] for index in range(200_000)]
    model = nn.Sequential(*(nn.Sequential(nn.ReLU()) for _ in range(3000)))
    assert path_of(model[2999][0]) == ("Sequential", "2999.0")
    assert samples


def test_no_code_of_the_programs_runs():
    calls = []

    class Nosy:
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

    class NosyList(Nosy, list):
        def __iter__(self):
            calls.append("iter")
            return super().__iter__()

    class NosyLayer(Nosy, nn.Linear):
        pass

    class NosyTensor(Nosy, nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, *_args, **_kwargs):
            calls.append(function)

    held = NosyList([Nosy(), NosyLayer(1, 1), NosyTensor(torch.ones(3))])
    tensor = held[2]
    calls.clear()
    assert path_of(held[1]) == ("NosyLayer", "")
    assert id(tensor) in map(id, reachable(torch.Tensor))
    assert [storage.nbytes() for storage in storages_of(tensor)] == [12]
    assert gradient_of(tensor) is None
    assert calls == []


def test_a_wrapper_tensor_has_the_storages_of_those_it_wraps():
    pair = TwoTensor(torch.ones(2), torch.ones(2))
    assert {s.data_ptr() for s in storages_of(pair)} == {pair.a.data_ptr(), pair.b.data_ptr()}


def test_a_local_variable_dies_at_its_del():
    tensor = torch.ones(1)
    alive = weakref.ref(tensor)
    assert id(tensor) in map(id, reachable(torch.Tensor))
    del tensor
    assert alive() is None


@pytest.mark.parametrize("event", ["call", "line"])
def test_a_search_from_inside_a_tracer_leaves_the_variables_bound(event):
    def tracer(_frame, seen, _argument):
        if seen == event:
            reachable(nn.Module)
        return tracer

    def traced(first):
        second = first + 1
        return first + second

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        result = traced(1)
    finally:
        sys.settrace(before)
    assert result == 3


def test_a_loss_made_in_every_step_is_searched_for_once(monkeypatch):
    searches = []
    monkeypatch.setattr(
        "torchblame.record.program.module_names.reachable", lambda kind: searches.append(kind) or ()
    )
    names = ModuleNames(Rows())
    assert len({names.id_of(nn.CrossEntropyLoss()) for _ in range(5)}) == 1
    assert len(searches) == 1
