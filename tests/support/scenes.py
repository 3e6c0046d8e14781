"""Literal recordings, written as stacks and milliseconds, for testing the analysis."""

from collections import defaultdict

from torchblame.analysis.merge import merge
from torchblame.analysis.model.stages import Options
from torchblame.analysis.reduce import reduce
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE, FrameKind, OpKind, SpanKind
from torchblame.store.tables import batch_from_rows, process_from_rows
from torchblame.store.writer import ProcessWriter

LOOP = 1
BACKWARD = "torch/autograd/graph.py:800:_engine_run_backward"


def ns(ms):
    return round(ms * 1_000_000)


class Scene:
    """A stack is frames with spaces between, outermost first.

    `7` is line 7 of train.py, `lib/model.py:3:Net.forward` a frame of the installed package `lib`,
    and `@a.b` the call of the module at that path (`@` is the root).
    """

    def __init__(self, **meta):
        defaults = {"id": "main", "recorder": "native", "lines": "sampled", "complete": True}
        if meta.get("recorder") == "kineto":
            defaults |= {"whole_run": False, "exact_lines": False}
        self.meta = ProcessMeta(**defaults | meta)
        self.rows = defaultdict(list)
        self.classes = {}
        self.texts = {"train.py": "".join(f"line_{n}()\n" for n in range(1, 100))}
        self._ids = defaultdict(dict)
        self._stages = defaultdict(int)

    def _intern(self, table, *row):
        ids = self._ids[table]
        if row not in ids:
            ids[row] = len(ids)
            self.rows[table].append((ids[row], *row))
        return ids[row]

    def name(self, text):
        return NONE if text is None else self._intern("names", text)

    def stack(self, frames):
        stack = NONE
        for frame in str(frames).split() if frames is not None else ():
            module = NONE
            if frame.startswith("@"):
                path = frame[1:]
                module = self._intern("modules", "Net", path, self.classes.get(path, "Layer"))
                frame = "torch/nn/modules/module.py:1700:Module._call_impl"
            elif frame.isdecimal():
                frame = f"train.py:{frame}:main"
            file, line, function = frame.split(":")
            known = self._intern("frames", file, function, int(line), FrameKind.PYTHON)
            stack = self._intern("stacks", stack, known, module)
        return stack

    def op(self, name, start, end, stack=None, *, makes=None, thread=LOOP, shapes=None, **inputs):
        """`makes` is the number of the autograd node that it builds."""
        numbering = NONE if self.meta.recorder == "kineto" else thread
        claim = (NONE, 0, NONE) if makes is None else (makes, 1, numbering)
        self._op(name, OpKind.OPERATOR, start, end, stack, thread, claim, shapes, **inputs)

    def node(self, name, start, end, stack=None, *, seq=NONE, by=LOOP, thread=LOOP, task=None):
        """A backward node in its task, which lasts as long unless `task` gives its span."""
        wrapper = f"autograd::engine::evaluate_function: {name}"
        self._op(name, OpKind.BACKWARD_NODE, start, end, stack, thread, (seq, 0, by))
        span = task or (start, end)
        self._op(wrapper, OpKind.BACKWARD_TASK, *span, stack, thread, (NONE, 0, NONE))

    def _op(
        self, name, kind, start, end, stack, thread, claim, shapes=None, values=None, dtypes=None
    ):
        when = ns(start), ns(end) - ns(start)
        row = thread, self.name(name), kind, *when, self.stack(stack), *claim
        self.rows["ops"].append((*row, *map(self.name, (shapes, values, dtypes))))

    def python(self, start, end, stack, thread=LOOP):
        """Python running, as a recorder keeps it: an interval, or a sample a millisecond."""
        if self.meta.lines == "traced":
            self.rows["samples"].append((thread, ns(start), ns(end - start), self.stack(stack)))
            return
        for tick in range(round(end - start)):
            self.sample(start + tick + 0.5, stack, thread)

    def sample(self, time, stack, thread=LOOP, since=1):
        self.rows["samples"].append((thread, ns(time), ns(since), self.stack(stack)))

    def call(self, time, stack, thread=LOOP):
        self.rows["module_calls"].append((thread, ns(time), self.stack(stack)))

    def span(self, name, start, end, kind=SpanKind.ANNOTATION, stack=None, key=NONE, thread=LOOP):
        when = ns(start), ns(end) - ns(start)
        self.rows["spans"].append((thread, kind, self.name(name), *when, self.stack(stack), key))

    def step(self, start, end, stage="train", found_by="optimizer", **flags):
        flags = {"open_start": 0, "warmup": 0, "observed": 1, "recorded": 1, "device": 0} | flags
        row = stage, self._stages[stage], LOOP, ns(start), ns(end), found_by, *flags.values()
        self.rows["steps"].append(row)
        self._stages[stage] += 1

    def _all_rows(self):
        files = {file for file, *_ in self._ids["frames"]}
        packages = {file: file.partition("/")[0] if "/" in file else "" for file in files}
        sources = [(file, self.texts.get(file, ""), packages[file]) for file in sorted(files)]
        return {**self.rows, "sources": sources}

    def process(self):
        return process_from_rows(self.meta, self._all_rows())

    def save(self, recording):
        writer = ProcessWriter(recording / self.meta.id)
        batches = {
            table: [batch_from_rows(table, rows)] for table, rows in self._all_rows().items()
        }
        writer.write(writer.encode(batches), self.meta)
        return recording

    def run(self, workers=(), **options):
        processes = [worker.process() for worker in workers]
        return merge([reduce(self.process(), processes, Options(**options))])


def by_line(run, column="total_ms", process="main"):
    """The lines that have any: train.py's by number, others by `file:line` or by their label."""
    found = defaultdict(float)
    for row in run.lines.filter(process=process).iter_rows(named=True):
        place = f"{row['file']}:{row['line']}" if row["file"] else row["function"]
        found[row["line"] if row["file"] == "train.py" else place] += row[column] or 0
    return {place: round(value, 3) for place, value in found.items() if round(value, 3)}


def by_key(frame, key, column):
    rows = frame.select(key, column).iter_rows()
    return {name: round(value, 3) for name, value in rows if value}


def training_step(scene, start=0, slow=0):
    """20 ms, and `slow` more in the fetch: two layers forward and backward, and the optimizer."""
    scene.span("Data", start, start + 2 + slow, SpanKind.FETCH, "10")
    scene.python(start, start + 2 + slow, "10")
    now = start + slow
    scene.call(now + 2, "11 @")
    for index in (0, 1):
        layer, seq = f"11 @ 4 @layers.{index}", 2 * round(start) + index
        forward, backward = now + 2 + 3 * index, now + 13 - 5 * index
        scene.call(forward, layer)
        scene.op("aten::mm", forward, forward + 3, layer, makes=seq)
        scene.node("MmBackward0", backward, backward + 5, f"12 {BACKWARD}", seq=seq)
    scene.span("Optimizer.step#SGD.step", now + 18, now + 20)
    scene.op("aten::add_", now + 18, now + 20, "13")


def training(steps=2, slow=0, **meta):
    scene = Scene(**meta)
    for start in range(0, steps * (20 + slow), 20 + slow):
        training_step(scene, start, slow)
        scene.step(start, start + 20 + slow)
    return scene
