"""Small training programs, each made from a seed, that print all that a profiler could change."""

import random
import textwrap

HEAD = """
import copy, gc, os, pickle, queue, signal, sys, threading, time, traceback, warnings, weakref
import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed({seed})
calls = {{}}

def count(name):
    calls[name] = calls.get(name, 0) + 1

model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 1))
data = torch.randn(64, 6)
make_optimizer = torch.optim.SGD
"""

# What goes before the loop, into it and after it. None depends on timing for what it prints.
FEATURES = {
    "subclass": (
        """
        class Counted(nn.Parameter):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                count("subclass")
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **(kwargs or {}))
        model[2].bias = Counted(model[2].bias.data)
        """,
        "",
        "",
    ),
    "mode": (
        """
        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                count("mode")
                return function(*args, **(kwargs or {}))
        Mode().__enter__()
        """,
        "",
        "",
    ),
    "nosy optimizer": (
        """
        class make_optimizer(torch.optim.SGD):
            def __getattribute__(self, name):
                count("attribute")
                return super().__getattribute__(name)
            def __eq__(self, other):
                return count("eq") or self is other
            def __hash__(self):
                return count("hash") or 1
            def __len__(self):
                return count("len") or 0
        """,
        "",
        "",
    ),
    "hooks": (
        """
        model[0].register_forward_hook(lambda *_: count("forward hook"))
        model[2].weight.register_hook(lambda gradient: count("hook") or gradient * 0.5)
        """,
        "",
        "",
    ),
    "thread": (
        """
        made = queue.Queue(2)
        def produce():
            for batch in DataLoader(range(100), generator=torch.Generator()):
                with torch.no_grad():
                    made.put(tuple(int(batch) + n for n in range(50)))
        if "mode" not in FEATURES:
            threading.Thread(target=produce, daemon=True).start()
        """,
        """
        if "mode" not in FEATURES:
            print(sum(made.get()))
        """,
        "",
    ),
    "fork": (
        "",
        """
        if step == 3:
            sys.stdout.flush()
            if not os.fork():
                print("child", model(data).sum().item(), flush=True)
                os._exit(5)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
        """,
        "",
    ),
    "caught exceptions": (
        """
        class Fails(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, gradient: 1 / 0)
        """,
        """
        try:
            if step % 2:
                Fails.apply(torch.ones(1, requires_grad=True)).backward()
            else:
                next(iter(DataLoader([0], collate_fn=lambda _: {}["key"])))
        except (ZeroDivisionError, KeyError) as error:
            print([frame.name for frame in traceback.extract_tb(error.__traceback__)])
        """,
        "",
    ),
    "evaluation": (
        """
        @torch.inference_mode()
        def evaluate():
            return [model(data).sum().item() for _ in range(3)]
        """,
        """
        if step % 4 == 1:
            print(evaluate(), torch.is_grad_enabled())
        """,
        "",
    ),
    "copies": (
        "",
        """
        if step == 4:
            print(sorted(vars(copy.deepcopy(model[1]))), len(pickle.dumps(model[1])))
            torch.utils.swap_tensors(nn.Linear(1, 1).weight, nn.Parameter(torch.ones(1, 1)))
        """,
        "",
    ),
    "lifetimes": (
        "",
        """
        activation = model(data)
        alive = weakref.ref(activation)
        torch.autograd.grad(activation.sum(), model[0].weight)
        del activation
        print(alive() is None)
        """,
        "",
    ),
    # Last, and apart from what is counted, since the number of passes depends on timing.
    "signals": (
        "",
        "",
        """
        class Preempted(TimeoutError):
            pass
        def preempt(*_):
            global raised
            raised = True
            raise Preempted
        signal.signal(signal.SIGALRM, preempt)
        weight = nn.Parameter(torch.ones(1))
        # Left to choose, torch drops a generator, and Python ignores what its closing raises.
        other, arrived = torch.optim.SGD([weight], lr=0.0, foreach=False), 0
        for attempt in range(40):
            raised = False
            torch.set_grad_enabled(True)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt * 1e-5)
                while not raised:
                    with torch.no_grad():
                        weight * 2
                    weight.sum().backward()
                    other.step()
            except Preempted:
                arrived += 1
        print(arrived, "arrived")
        """,
    ),
}
BATCHES = ["data.split(4)", "DataLoader(data, 4, shuffle=True)"]
UPDATES = [
    """
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    """,
    """
    optimizer = make_optimizer(model.parameters(), lr=0.01)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    """,
    """
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    """,
    """
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.01 * parameter.grad
            parameter.grad = None
    """,
    """
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    for parameter, gradient in zip(model.parameters(), gradients):
        parameter.data -= 0.01 * gradient
    """,
]
ENDINGS = [
    "",
    "sys.exit(3)",
    "raise KeyboardInterrupt",
    "sys.stdout.flush()\nos.kill(os.getpid(), signal.SIGTERM)",
    """
    class Loud(Exception):
        def __str__(self):
            print("described")
            return "loud"
    raise Loud
    """,
]


def generate(seed):
    chance = random.Random(seed)
    chosen = [name for name in FEATURES if chance.random() < 0.45]
    before, inside, after = (
        "".join(textwrap.dedent(FEATURES[name][place]) for name in chosen) for place in range(3)
    )
    update = textwrap.dedent(UPDATES[seed % len(UPDATES)])
    if "optimizer" in update:
        before += "optimizer = make_optimizer(model.parameters(), lr=0.01)\n"
        before += "scaler = torch.GradScaler('cpu', 2.0**127)\n"
    body = f"loss = model(batch).square().mean(){update}print(loss.item().hex())\n{inside}"
    return (
        f"FEATURES = {chosen}{HEAD.format(seed=seed)}{before}"
        f"for step, batch in enumerate({chance.choice(BATCHES)}):\n{textwrap.indent(body, '    ')}"
        f"print(sorted(calls.items()), torch.rand(1).item(), torch.is_grad_enabled())\n"
        f"{after}{textwrap.dedent(chance.choice(ENDINGS))}\n"
    )
