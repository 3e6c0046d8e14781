"""What every step of a device run gets, on either recorder: its pace, and its late kernels."""

from collections.abc import Hashable

from torchblame.record.device import devices, graphs
from torchblame.record.device.kernels import running_collector
from torchblame.record.device.pace import Pace
from torchblame.record.device.workspaces import cublas_workspaces
from torchblame.record.parts import Part, PartContext, Step
from torchblame.record.program.objects import tensor_property
from torchblame.record.program.reach import members
from torchblame.store.schema import NONE, Role

_MOST_MODULES_ASKED = 64
_STEPS_TO_SETTLE = 2  # after so many, the program has used all of its devices


class DevicePart(Part):
    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._pace = Pace(context.rows["step_device"].append)
        self._searches_left = _STEPS_TO_SETTLE
        self._graphs = graphs.GraphWatch(context.guarded(self._graph_replayed))

    def step_may_end(self, now_ns: int) -> None:
        if devices.cuda_is_awake():
            self._pace.mark(now_ns)

    def step_ended(self, step: Step) -> None:
        if step.number < _STEPS_TO_SETTLE:
            self._describe_devices()
        if devices.cuda_is_awake():
            self._pace.end_step(step.end_ns)
            if step.observed and self._context.settings.memory:
                self._label_workspaces(step)
            if kernels := running_collector():
                kernels.patience_ns = self._pace.patience_ns
                kernels.stop_if_drained()

    def window_closed(self) -> None:
        kernels = running_collector()
        if kernels and not kernels.is_late:  # recording has halted
            kernels.stop_soon()

    def awaits_events(self) -> bool:
        return running_collector() is not None

    def before_write(self) -> None:
        if kernels := running_collector():
            kernels.stop_soon(only_if_overdue=True)

    def run_ended(self, end_ns: int, error: BaseException | None) -> None:
        self._describe_devices()
        is_moving = self._pace.finish()
        if kernels := running_collector():
            if is_moving:
                kernels.wait()
            kernels.stop_now()

    def close(self) -> None:
        self._graphs.remove()

    def _graph_replayed(self, site: Hashable, launches: int) -> None:
        if kernels := running_collector():
            kernels.note_replay(launches)
        self._context.graph_replayed(site)

    def _label_workspaces(self, step: Step) -> None:
        """A search is slow. What it has found keeps its label in later windows."""
        if self._searches_left and devices.gpus_in_use() and not graphs.is_capturing():
            self._searches_left -= 1
            for index, address, size in cublas_workspaces():
                device = self._context.observer.name(f"cuda:{index}")
                row = (step.end_ns, device, address, size, Role.CUBLAS_WORKSPACE, NONE)
                self._context.rows["storages"].append(row)

    def _describe_devices(self) -> None:
        meta = self._context.meta
        places = {str(facts["device"]) for facts in meta.optimizers if facts["device"]}
        for module, _ in self._context.observer.modules()[:_MOST_MODULES_ASKED]:
            for _, weight in members(module, "_parameters"):
                places.add(str(tensor_property(weight, "device")))
        meta.devices = {**meta.devices, **devices.product_names(places)}
        meta.device_bytes, meta.capabilities = devices.sizes_and_capabilities()
