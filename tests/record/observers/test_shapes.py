"""Operators' inputs are recorded in the first window by default, and do the program no harm."""

import json

import polars as pl
import pytest
from forking import record_each
from harness import Project

from torchblame.analysis.link.linker import link
from torchblame.reading.finding import folders_at
from torchblame.store.reader import Stored

HEAD = """
    import torch, weakref
    from torch.multiprocessing.reductions import StorageWeakRef
    w = torch.ones(4, 4, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0)

    def steps(count):
        for step in range(count):
            yield step
            torch.mm(w, w).half().sum(1).sum().backward()
            optimizer.step()
"""
PLAIN = "for _ in steps(12): pass"
PROGRAMS = {
    "plain": PLAIN,
    "asked": PLAIN,
    "swaps": """
        for step in steps(8):
            a, b = torch.ones(2), torch.zeros(3)
            a + 1, b + 1
            if step == 4:
                torch.utils.swap_tensors(a, b)
                assert len(a) == 3
    """,
    "transforms": """
        def double(x):
            y = x * 2
            return y + 1

        for step in steps(8):
            x = torch.ones(1000)
            storage = StorageWeakRef(x.untyped_storage())
            torch.func.jvp(double, (x,), (x,))
            del x
            assert storage.expired(), step
    """,
    "late_transform": """
        for step in steps(8):
            x = torch.ones(1000)
            storage = StorageWeakRef(x.untyped_storage())
            if step == 4:
                torch.vmap(torch.sin)(x)
            del x
            assert storage.expired(), step
    """,
    "sparse": """
        for step in steps(8):
            x = torch.ones(3, 3).to_sparse()
            storage = StorageWeakRef(x._values().untyped_storage())
            x * 2
            del x
            assert storage.expired(), step
    """,
    "subclass": """
        asked = []

        class Sized(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl

            @classmethod
            def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
                asked.append(func)
                return {"dim": 1, "size": (3,), "sym_size": (3,)}.get(func.__name__.split(".")[0])

        x = torch.Tensor._make_wrapper_subclass(Sized, (3,), dispatch_sizes_strides_policy="sizes")
        counts = set()
        for step in steps(8):
            asked.clear()
            torch.ops.aten.neg.default(x)
            counts.add(len(asked))
        assert len(counts) == 1, counts
    """,
}


@pytest.fixture(scope="module")
def project(tmp_path_factory, recorder):
    project = Project(tmp_path_factory.mktemp("shapes"), recorder)
    options = {name: {"recorder": recorder, "schedule": "all"} for name in PROGRAMS}
    options["asked"]["shapes"] = True
    record_each(project, PROGRAMS, HEAD, options=options)
    return project


def inputs_by_step(project, program, name):
    linked = link(Stored(*folders_at(project.folder / program)))
    texts = (linked.text(linked.ops[column]) for column in ("name", "shapes", "values", "dtypes"))
    ops = pl.DataFrame([linked.ops["step"], *texts]).filter(name=name).drop_nulls("shapes")
    first = ops.unique("step", keep="first").drop("name")
    return {step: [*map(json.loads, inputs)] for step, *inputs in first.iter_rows()}


def test_the_first_window_has_shapes_values_and_types(project):
    found = inputs_by_step(project, "plain", "aten::sum")
    assert sorted(found.keys() - {1}) == [2, 3, 4, 5, 6]  # those after the warm-up
    shapes, values, dtypes = found[3]
    assert (shapes[0], values[1:3], dtypes[:2]) == ([4, 4], [[1], False], ["float16", ""])


def test_asking_for_shapes_gives_them_in_every_step(project):
    assert sorted(inputs_by_step(project, "asked", "aten::sum")) == list(range(12))


def test_flops_are_the_same_either_way(project):
    plain, asked = (
        project.report(path=project.folder / name).named("ops", "aten::mm")
        for name in ("plain", "asked")
    )
    assert plain["flops"] == asked["flops"] == plain["calls"] * 2 * 4**3


def test_shapes_go_on_after_a_swap(project):
    """The programs themselves assert that no tensor is held, and no subclass asked."""
    assert {3, 5} <= inputs_by_step(project, "swaps", "aten::sum").keys()
