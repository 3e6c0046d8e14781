"""Real CUDA and ROCm events, in the form that Kineto gives them live, through our conversion."""

import gzip
import json
from collections import defaultdict
from itertools import count
from types import SimpleNamespace

import pytest

from torchblame.record.device.kineto.activity import read_activity
from torchblame.record.device.kineto.clock import Clock
from torchblame.store.schema import KernelKind

ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset", "gpu_user_annotation", "cuda_sync")


def live_event(event):
    arguments, category = event.get("args", {}), event["cat"]
    on_device = category in ON_DEVICE or arguments.get("Device Type", 0) > 0
    values = {
        "name": event["name"],
        "device_type": SimpleNamespace(name="CUDA" if on_device else "CPU"),
        "device_index": event["pid"],
        "device_resource_id": event["tid"],
        "start_ns": round(event["ts"] * 1000),
        "duration_ns": round(event.get("dur", 0) * 1000),
        "correlation_id": arguments.get("correlation", 0),
        "scope": 7 if category == "user_annotation" else 0,
        "sequence_nr": arguments.get("Sequence number", -1),
        "metadata_json": json.dumps(arguments)[1:-1],
    }
    return SimpleNamespace(**{key: (lambda value=value: value) for key, value in values.items()})


@pytest.mark.parametrize(
    "name",
    ["sync_alexnet_a100", "triton_driver_a100", "h100_bert_stack_memory", "rocm_mi250_tiny_train"],
)
def test_the_conversion_keeps_every_kernel_and_its_launch(corpus, name):
    [path] = (corpus / name).glob("*.json*")
    data = path.read_bytes()
    events = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["traceEvents"]
    events = [e for e in events if e.get("ph") in ("X", "i") and isinstance(e.get("pid"), int)]
    names = defaultdict(count().__next__)
    live = [live_event(event) for event in events if "cat" in event]
    clock = Clock((0, 0), (1, 1))
    rows = read_activity(live, names.__getitem__, clock, lambda thread, _: thread, lambda _: True)

    def of(*categories):
        return [event for event in events if event.get("cat") in categories]

    for kind, category in zip(KernelKind, ON_DEVICE, strict=False):
        ours = [(row[0], row[1], row[3], row[5]) for row in rows.kernels if row[2] == kind]
        assert ours == [
            (e["pid"], e["tid"], names[e["name"]], round(e["dur"] * 1000)) for e in of(category)
        ]
    assert rows.kernels
    assert [row[7] for row in rows.kernels if row[2] == KernelKind.COPY] == [
        e["args"].get("bytes", -1) for e in of("gpu_memcpy")
    ]
    assert [(row[0], row[5], row[6]) for row in rows.waits] == [
        (e["pid"], e["args"]["correlation"], e["args"].get("wait_on_stream", -1))
        for e in of("cuda_sync")
    ]
    assert [(row[0], row[4]) for row in rows.launches] == [
        (e["tid"], e["args"]["correlation"]) for e in of("cuda_runtime", "cuda_driver")
    ]
