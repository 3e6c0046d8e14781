"""An observer that captures nothing, a clock that moves when told, and a part that listens."""

from torchblame.record.parts import Part

MS = 1_000_000


class FakeClock:
    def __init__(self):
        self.now_ns = 10**12

    def __call__(self):
        return self.now_ns

    def wait(self, milliseconds):
        self.now_ns += round(milliseconds * MS)
        return self.now_ns


class FakeObserver:
    """`start` takes `start_cost_ms`, so that tests can see where our own time goes."""

    def __init__(self, clock, start_cost_ms=0):
        self.on = self.closed = self.loses_events = False
        self.events_are_ready = True
        self.starts = 0
        self._clock, self._start_cost_ms = clock, start_cost_ms

    def want_shapes(self, wanted):
        self.shapes = wanted

    def start(self, device):
        self.starts += not self.on
        self._clock.wait(self._start_cost_ms * (not self.on))
        self.on = True
        return False

    def stop(self):
        self.on = False

    halt = stop

    def close(self):
        self.on, self.closed = False, True

    def end_step(self, more_to_come):
        return self.events_are_ready

    def lost_events(self):
        lost, self.loses_events = self.loses_events, False
        return lost

    def covers(self, start_ns, end_ns):
        return True

    def name(self, text):
        return 0

    def captured_bytes(self):
        return 0

    def modules(self):
        return []

    def drain(self):
        return {}

    def _nothing(self):
        pass

    end_startup = end_optimizer_range = catch_up = ignore_this_thread = _nothing


class Listener(Part):
    def __init__(self):
        self.steps, self.marks, self.events = [], [], []
        self.waiting = False

    def step_may_end(self, now_ns):
        self.marks.append(now_ns)

    def step_ended(self, step):
        self.steps.append(step)

    def stage_changed(self, stage, at_ns):
        self.events.append(stage)

    def window_opened(self):
        self.events.append("opened")

    def window_closed(self):
        self.events.append("closed")

    def awaits_events(self):
        return self.waiting

    def run_ended(self, end_ns, error):
        self.events.append("ended")

    def recording_stopped(self):
        self.events.append("stopped")

    def close(self):
        self.events.append("undone")

    def forked(self):
        self.events.append("forked")
