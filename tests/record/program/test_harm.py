"""Looking for the program's models disturbs nothing in it."""

import pytest

PROGRAM = """
import gc, queue, threading, time
import torch, torchblame

calls, done = [], False

class Counted(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls.append(function)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

def sample():
    time.sleep(0.0002)
    return torch.ones(8)

def prefetch(batches):
    try:
        while not done:
            batches.put(tuple(sample() for _ in range(13)))  # resized while it is built
    except BaseException as error:
        batches.put(error)

def train(profiler):
    calls.clear()
    nets = torch.nn.ModuleDict({"body": torch.nn.Linear(8, 8), "head": torch.nn.Linear(8, 1)})
    nets["body"].weight = Counted(nets["body"].weight.data)
    optimizer = torch.optim.SGD(nets.parameters(), lr=0.01)
    gc.freeze()
    with profiler:
        for _ in range(12):
            nets["head"](nets["body"](torch.stack(batches.get()))).sum().backward()
            optimizer.step()
    return list(calls)

batches = queue.Queue()
thread = threading.Thread(target=prefetch, args=[batches])
thread.start()
try:
    assert train(torch.enable_grad()) == train(torchblame.profile("out"))
finally:
    done = True
thread.join()
assert not any(isinstance(batch, BaseException) for batch in batches.queue)
"""


@pytest.mark.preloaded
def test_threads_and_subclasses_see_nothing_and_frozen_models_have_paths(either):
    either.write(PROGRAM)
    either.python("train.py")
    assert either.report().module("head", "ModuleDict")["calls"] == 5
