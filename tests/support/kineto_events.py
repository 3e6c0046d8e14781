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
