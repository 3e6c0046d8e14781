"""The steps of a trace, and its tables on devices and communication. Times are microseconds."""

import json

import pytest
from kineto_events import event, everything, kernel, launch, memory, op, step, wait, write

from torchblame.importers.kineto import read_traces
from torchblame.store.schema import NONE, WaitKind


@pytest.fixture
def read(tmp_path):
    return lambda events, **keys: read_traces([write(tmp_path / "t.json", events, **keys)])[0]


def rows(process, table, *columns):
    found = process.tables[table].to_pylist()
    names = process.tables["names"]["text"].to_pylist()

    def shown(column, value):
        if column in ("name", "group") and table != "groups":
            return names[value] if value != NONE else None
        return round(value / 1000) if column.endswith("_ns") else value

    return [tuple(shown(column, row[column]) for column in columns) for row in found]


def update(start, name="SGD"):
    return event("user_annotation", f"Optimizer.step#{name}.step", start, 10)


def node(start):
    return op("MmBackward0", start, 5, seq=start, backward=True)


def test_the_optimizer_ends_steps_where_none_are_marked(read):
    loop = [e for at in (5000, 5100, 5200) for e in (node(at + 20), update(at + 90))]
    process = read([op("aten::normal_", 0, 4000), *loop, op("aten::save", 5400, 1900)])
    assert rows(process, "steps", "start_ns", "end_ns", "found_by", "warmup", "recorded") == [
        (0, 5100, "optimizer", 1, 0),
        (5100, 5200, "optimizer", 0, 1),
        (5200, 5300, "optimizer", 0, 1),
        (5300, 7300, "edge", 0, 0),
    ]


def test_with_no_start_up_to_speak_of_the_sums_cover_the_whole_trace(read):
    loop = [e for at in (300, 400, 500) for e in (node(at + 20), update(at + 90))]
    process = read([op("aten::normal_", 0, 200), *loop, op("aten::item", 600, 50)])
    assert rows(process, "steps", "end_ns", "recorded") == [(400, 1), (500, 1), (600, 1), (650, 1)]


@pytest.mark.parametrize("between", ["nothing", "a backward"])
def test_two_optimizers_make_one_step(read, between):
    events = []
    for at in (0, 100, 200):
        events += [node(at), update(at + 30), update(at + 90, "Adam")]
        if between == "a backward":
            events += [event("user_annotation", "enumerate(DataLoader)#x", at, 1), node(at + 50)]
    assert rows(read(events), "steps", "end_ns", "recorded") == [(100, 1), (200, 1), (300, 1)]


@pytest.mark.parametrize(("work", "last"), [(0, "stub"), (1, "trace")])
def test_the_range_that_the_last_step_opens_is_no_step(read, work, last):
    ending = [op("aten::mm", 1005, 5)] * work + [launch(9, 1010, 900, "cudaDeviceSynchronize")]
    calls = [op("aten::mm", 10 * n, 5) for n in range(15)]
    process = read([step(1, 0, 1000), step(2, 1000, 949), *calls, *ending])
    assert rows(process, "steps", "found_by") == [("trace",), (last,)]


def test_each_step_is_done_when_its_last_kernel_is(read):
    events = [step(1, 0, 100), step(2, 100, 100), launch(5, 10), launch(7, 110), launch(8, 120)]
    events += [kernel("queued before", 1, 0, 150), kernel("a", 5, 150, 300)]
    events += [kernel("launch missing", 6, 450, 10), kernel("a", 7, 460, 300)]
    process = read([*events, kernel("b", 8, 130, 10, device=1)])
    assert rows(process, "step_device", "device", "time_ns", "done_ns") == [
        *[(0, 0, 150), (0, 100, 460), (0, 200, 760), (0, 760, 760)],
        *[(1, 0, 0), (1, 100, 100), (1, 200, 200), (1, 760, 760)],
    ]


def test_synchronisations_are_waits(read):
    after = {"wait_on_stream": 7, "wait_on_cuda_event_record_corr_id": 1}
    process = read(
        [
            launch(2, 0),
            wait("Stream Wait Event", 2, 1, 2, stream=20, **after),
            wait("Stream Sync", 3, 10, 5),
            wait("Context Sync", 4, 20, 9, stream=2**32 - 1),
        ]
    )
    columns = "kind", "stream", "dur_ns", "correlation", "event_stream", "event_correlation"
    assert rows(process, "waits", *columns) == [
        (WaitKind.STREAM_FOR_EVENT, 20, 2, 2, 7, 1),
        (WaitKind.HOST_FOR_STREAM, 7, 5, 3, NONE, NONE),
        (WaitKind.HOST_FOR_DEVICE, NONE, 9, 4, NONE, NONE),
    ]


def test_collectives_have_their_group_and_size(read):
    trace = everything()
    sent = {"Collective name": "send", "In msg nelems": 8, "dtype": "BFloat16", "Dst Rank": 0}
    more = [
        event("cpu_op", "record_param_comms", 700, 10, args=sent | {"Seq": 41}),
        event("cpu_op", "record_param_comms", 720, 10, args={"Collective name": "wait"}),
        event("user_annotation", "nccl:all_reduce", 601, 10),
        event("user_annotation", "gloo:all_reduce", 740, 10),
    ]
    process = read(trace.pop("traceEvents") + more, **trace)
    assert rows(
        process, "collectives", "time_ns", "name", "group", "sequence", "peer", "bytes"
    ) == [
        (625, "allreduce", "0", NONE, NONE, 8192),
        (705, "send", None, 41, 0, 16),
        (745, "allreduce", None, NONE, NONE, NONE),
    ]
    assert rows(process, "groups", "name", "backend", "ranks") == [
        ("0", "nccl", json.dumps([0, 1]))
    ]


@pytest.mark.parametrize(
    ("events", "devices"),
    [
        ([node(10)], []),
        ([launch(1, 1)], ["cuda"]),
        ([memory(1, 512, 512)], ["cuda:0"]),
        ([op("aten::cudnn_convolution", 10, 5)], ["cuda"]),
        ([op("MmBackward0", 10, 5, seq=1, backward=True, tid=101)], ["cuda"]),
    ],
)
def test_work_on_a_gpu_is_known_without_its_kernels(read, events, devices):
    gpus = [{"id": 0, "name": "A100"}]
    process = read([op("aten::mm", 0, 5, seq=1), *events], deviceProperties=gpus)
    assert process.meta.devices == dict.fromkeys(devices, "A100")
