"""Loops whose costs can be turned up and down, for `bench.replay`.

It takes a folder, and as JSON each scene's settings. It records each scene there, and beside that
writes its mean step in milliseconds with no profiler: as it is, and then under each setting.
"""

import json
import os
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchblame

RECORDED, WARMUP, TIMED, ROUNDS = 24, 4, 8, 3
MS = 1_000_000  # of `torch.cuda._sleep`, on the simulated GPU
knobs = defaultdict(lambda: 1.0)
rank = int(os.environ.get("RANK", 0))


def trainer(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def train():
        optimizer.zero_grad()
        loss = model(inputs).sum()
        loss.backward()
        optimizer.step()
        return loss

    return train


def small(device="cpu"):
    return nn.Linear(16, 16, device=device), torch.ones(4, 16, device=device)


class Repeats(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(384, 384)

    def forward(self, inputs):
        for _ in range(round(3 * knobs["block"])):
            inputs = self.layer(inputs)  # knob: block
        return inputs


def cpu():
    mixer = torch.randn(384, 384) / 20
    train = trainer(Repeats(), torch.randn(256, 384))
    while True:
        for _ in range(round(8 * knobs["products"])):
            mixer @ mixer  # knob: products
        time.sleep(0.005 * knobs["pause"])  # knob: pause
        yield train()


class Slow(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.06 * knobs["load"])  # knob: load
        return torch.ones(16)


def workers():
    train = trainer(*small())
    for _ in DataLoader(Slow(), num_workers=2):
        time.sleep(0.012 * knobs["compute"])  # knob: compute
        yield train()


def prepare():
    time.sleep(0.04 * knobs["helper"])  # knob: helper


def thread():
    train = trainer(*small())
    with ThreadPoolExecutor(1) as pool:
        while True:
            future = pool.submit(prepare)
            time.sleep(0.02)
            future.result()
            yield train()


def ranks():
    model, inputs = small()
    train = trainer(nn.parallel.DistributedDataParallel(model), inputs)
    while True:
        time.sleep(0.03 + 0.015 * (rank == 2))
        if rank == 1:
            time.sleep(0.03 * knobs["late"])  # knob: late
        yield train()


def pipeline():
    train, message = trainer(*small()), torch.ones(16)
    while True:
        if rank == 0:
            time.sleep(0.02 * knobs["stage"])  # knob: stage
            dist.send(message, 1)
            time.sleep(0.005)
            dist.recv(message, 1)
        else:
            dist.recv(message, 0)
            time.sleep(0.02 * knobs["next"])  # knob: next
            dist.send(message, 0)
        yield train()


def gpu():
    train = trainer(*small("cuda"))
    while True:
        torch.cuda._sleep(round(30 * MS * knobs["kernel"]))  # knob: kernel
        time.sleep(0.01 * knobs["host"])  # knob: host
        yield train()


def gpu_sync():
    train, stream = trainer(*small("cuda")), torch.cuda.Stream()
    while True:
        time.sleep(0.01)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(round(10 * MS * knobs["side"]))  # knob: side
        torch.cuda._sleep(20 * MS)
        torch.cuda.current_stream().wait_stream(stream)
        loss = train()
        if knobs["read"]:
            loss.item()  # knob: read
        yield loss


def gpu_ranks():
    train = trainer(*small("cuda"))
    message = torch.empty(round(25_000_000 * knobs["message"]), device="cuda")
    while True:
        torch.cuda._sleep(10 * MS)
        if rank == 1:
            torch.cuda._sleep(round(20 * MS * knobs["slow"]))  # knob: slow
        dist.all_reduce(message)  # knob: message
        yield train()


SCENES = {"cpu": cpu, "workers": workers, "thread": thread}
SCENES |= {"two-ranks": ranks, "four-ranks": ranks, "pipeline": pipeline}
SCENES |= {"gpu": gpu, "gpu-sync": gpu_sync, "gpu-ranks": gpu_ranks}


def times_after(scene, setting, *counts):
    """Runs that many steps, and then that many more."""
    knobs.clear()
    knobs.update(setting)
    steps, times = SCENES[scene](), []
    for count in counts:
        for _ in range(count):
            next(steps)
        if scene.startswith("gpu"):
            torch.cuda.synchronize()
        times.append(time.perf_counter())
    steps.close()
    return times


def mean_step_ms(scene, setting):
    start, end = times_after(scene, setting, WARMUP, TIMED)
    return (end - start) * 1000 / TIMED


def main(folder, scenes):
    on_gpu = any(scene.startswith("gpu") for scene in scenes)
    if on_gpu:
        torch.cuda.set_device(rank)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if on_gpu else "gloo")
    for scene, settings in scenes.items():
        with torchblame.profile(folder / scene):
            times_after(scene, {}, RECORDED)
        rounds = [[mean_step_ms(scene, one) for one in ({}, *settings)] for _ in range(ROUNDS)]
        if rank == 0:
            medians = list(map(statistics.median, zip(*rounds, strict=True)))
            (folder / f"{scene}.json").write_text(json.dumps(medians))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
