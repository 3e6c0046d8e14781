"""Writes small traces in Kineto's format. Times are microseconds after `BASE`."""

import json

BASE = 1_700_000_000_000_000
PID = 100


def event(cat, name, start, dur, tid=PID, pid=PID, args=None):
    head = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid}
    return {**head, "ts": BASE + start, "dur": dur, "args": args or {}}


def op(name, start, dur, seq=None, backward=False, **options):
    args = {} if seq is None else {"Sequence number": seq, "Fwd thread id": int(backward)}
    return event("cpu_op", name, start, dur, args=args, **options)


def call(name, start, dur, **options):
    return event("python_function", name, start, dur, **options)


def step(number, start, dur, **options):
    return event("user_annotation", f"ProfilerStep#{number}", start, dur, **options)


def launch(correlation, start, dur=5, name="cudaLaunchKernel", **options):
    return event("cuda_runtime", name, start, dur, args={"correlation": correlation}, **options)


def kernel(name, correlation, start, dur, stream=7, device=0, cat="kernel", **args):
    args = {"correlation": correlation, "stream": stream, "device": device, **args}
    return event(cat, name, start, dur, tid=stream, pid=device, args=args)


def text(events, indent=1, **keys):
    return json.dumps({"schemaVersion": 1, **keys, "traceEvents": events}, indent=indent)


def write(path, events, **keys):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text(events, **keys))
    return path


def memory(time, size, total, address=4096):
    args = {"Device Type": 1, "Device Id": 0, "Addr": address, "Bytes": size}
    args |= {"Total Allocated": total, "Total Reserved": 2_097_152}
    head = {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "pid": PID, "tid": PID}
    return {**head, "ts": BASE + time, "args": args}


def wait(name, correlation, start, dur, stream=7, **args):
    return kernel(name, correlation, start, dur, stream, cat="cuda_sync", **args)


def everything():
    """A trace with one of each thing that is read."""
    inputs = {"Input Dims": [[12, 1024], [1024, 8], []], "Concrete Inputs": ["", "", "2"]}
    inputs |= {"Input type": ["c10::Half", "c10::Half", "Scalar"], "Sequence number": 3}
    sent = {"Collective name": "allreduce", "In msg nelems": 2048, "dtype": "Float"}
    sent |= {"Process Group Name": "0", "Process Group Ranks": "[0, 1]", "Group size": 2}
    after = {"wait_on_stream": 7, "wait_on_cuda_event_record_corr_id": 12}
    named = {"ph": "M", "name": "thread_name", "pid": PID, "tid": 101, "args": {"name": "autograd"}}
    events = [
        named,
        step(1, 0, 1000),
        call("train.py(1): main", 0, 1000),
        call("nn.Module: Net_0", 10, 300),
        call("net.py(5): forward", 11, 290.5),
        event("cpu_op", "aten::mm", 30, 60, args=inputs),
        memory(32, 1024, 5120),
        launch(11, 40),
        kernel("gemm", 11, 60, 300),
        op("MmBackward0", 450, 50, seq=3, backward=True, tid=101),
        event("cpu_op", "record_param_comms", 600, 50, args=sent),
        launch(13, 610, name="cudaStreamWaitEvent"),
        wait("Stream Wait Event", 13, 612, 1, stream=20, **after),
        launch(14, 620),
        kernel("ncclKernel_AllReduce", 14, 630, 100, stream=20),
        launch(15, 800, name="cudaMemcpyAsync"),
        kernel("Memcpy DtoH", 15, 810, 2, cat="gpu_memcpy", bytes=4096),
        memory(900, -1024, 4096),
    ]
    group = {"pg_name": "0", "backend_config": "cuda:nccl", "pg_size": 2, "ranks": [0, 1]}
    return {
        "schemaVersion": 1,
        "deviceProperties": [{"id": 0, "name": "NVIDIA A100"}],
        "distributedInfo": {"backend": "nccl", "rank": 1, "world_size": 2, "pg_config": [group]},
        "traceEvents": events,
        "baseTimeNanoseconds": 1_000_000_000,
    }
