"""What the GPUs did, blamed on the host lines that launched it or kept them waiting."""

from torchblame.analysis.device.join import join_kernels
from torchblame.analysis.device.merge import Device, device_json, merge_devices
from torchblame.analysis.device.reduce import DeviceDetail, reduce_device

__all__ = [
    "Device",
    "DeviceDetail",
    "device_json",
    "join_kernels",
    "merge_devices",
    "reduce_device",
]
