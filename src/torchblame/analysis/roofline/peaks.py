"""The most that a processor can compute and move in a second."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from torchblame.errors import TorchblameError

DTYPES = ("float64", "float32", "tf32", "float16", "bfloat16", "float8", "int8")
_TERA, _GIGA = 1e12, 1e9

# The makers' figures for dense matrices, with sums in float32: half of those "with sparsity".
# By the end of the device's name: TFLOP/s for each of `DTYPES` (0: none), and the memory's GB/s.
_MAKERS: dict[str, tuple[tuple[float, ...], float]] = {
    r"V100-SXM2.*": ((7.8, 15.7, 0, 125, 0, 0, 0), 900),
    r"V100-PCIE.*": ((7, 14, 0, 112, 0, 0, 0), 900),
    r"T4": ((0, 8.1, 0, 65, 0, 0, 130), 320),
    r"A10": ((0, 31.2, 62.5, 125, 125, 0, 250), 600),
    r"A40": ((0, 37.4, 74.8, 149.7, 149.7, 0, 299.3), 696),
    r"A100-(SXM4-40GB|PCIE-40GB|PG509-200)": ((19.5, 19.5, 156, 312, 312, 0, 624), 1555),
    r"A[18]00 80GB PCIe": ((19.5, 19.5, 156, 312, 312, 0, 624), 1935),
    r"A[18]00-SXM4-80GB": ((19.5, 19.5, 156, 312, 312, 0, 624), 2039),
    r"L4": ((0, 30.3, 60, 121, 121, 242, 242), 300),
    r"L40S": ((0, 91.6, 183, 362, 362, 733, 733), 864),
    r"H100 PCIe": ((51, 51, 378, 756, 756, 1513, 1513), 2000),
    r"H100 NVL": ((60, 60, 418, 835, 835, 1671, 1671), 3900),
    r"H100 80GB HBM3": ((67, 67, 495, 989, 989, 1979, 1979), 3350),
    r"H200 NVL": ((60, 60, 418, 835, 835, 1671, 1671), 4800),
    r"H200": ((67, 67, 495, 989, 989, 1979, 1979), 4800),
    r"B200": ((37, 75, 1100, 2250, 2250, 4500, 4500), 7700),
    r"RTX 3090": ((0, 35.6, 35.6, 71, 71, 0, 284), 936),
    r"RTX 4090": ((0, 82.6, 82.6, 165, 165, 330, 661), 1008),
    r"RTX 5090": ((0, 104.8, 104.8, 209.5, 209.5, 419, 838), 1792),
    r"MI210": ((45.3, 45.3, 0, 181, 181, 0, 181), 1600),
    r"MI300X": ((163.4, 163.4, 653.7, 1307, 1307, 2615, 2615), 5300),
    r"MI325X": ((163.4, 163.4, 653.7, 1307, 1307, 2615, 2615), 6000),
}


@dataclass(frozen=True)
class Peak:
    name: str  # the device's, as torch gives it
    flops_per_s: dict[str, float]  # by those of `DTYPES` that are known
    bytes_per_s: float | None
    given: bool = False  # whether any figure is the user's

    @property
    def has_tensor_cores(self) -> bool:
        return self.flops_per_s.get("float16", 0) > self.flops_per_s.get("float32", math.inf)

    def of(self, dtype: str | None) -> float | None:
        """For products of tensors of that type."""
        if dtype is None:
            figures = {self.flops_per_s.get(name) for name in DTYPES}
            return figures.pop() if len(figures) == 1 else None
        if dtype == "tf32" and dtype not in self.flops_per_s:
            dtype = "float32"
        return self.flops_per_s.get(dtype.partition("_")[0])


@dataclass(frozen=True)
class GivenPeak:
    """What the user says of the processor; it goes before the maker's figures."""

    tflops: Mapping[str, float]
    gb_per_s: float | None

    @classmethod
    def checked(
        cls, tflops: float | Mapping[str, float] | None, gb_per_s: float | None
    ) -> "GivenPeak":
        """One number for `tflops` stands for every dtype."""
        if not isinstance(tflops, Mapping):
            tflops = {} if tflops is None else dict.fromkeys(DTYPES, tflops)
        if unknown := set(tflops) - set(DTYPES):
            raise TorchblameError(
                "bad-peak",
                f"there is no peak for {min(map(repr, unknown))}. Choose from {', '.join(DTYPES)}.",
            )
        for figure in (*tflops.values(), *([] if gb_per_s is None else [gb_per_s])):
            if not isinstance(figure, int | float) or not 0 < figure < _GIGA:
                raise TorchblameError(
                    "bad-peak",
                    f"{figure!r} can't be a peak. Give TFLOP/s and GB/s as numbers above 0, "
                    "such as 312 and 2039.",
                )
        return cls(tflops, gb_per_s)

    def over(self, maker: Peak | None, name: str) -> Peak | None:
        if not self.tflops and not self.gb_per_s:
            return maker
        maker = maker or Peak(name, {}, None)
        flops = maker.flops_per_s | {dtype: n * _TERA for dtype, n in self.tflops.items()}
        moved = self.gb_per_s * _GIGA if self.gb_per_s else maker.bytes_per_s
        return Peak(name, flops, moved, given=True)


def peak_of(device_name: str) -> Peak | None:
    """None for a device that is not listed, such as a laptop's model or a MIG slice."""
    for ending, (tflops, gb_per_s) in _MAKERS.items():
        if re.search(rf"(?i)\b{ending}$", device_name.strip()):
            flops = {dtype: n * _TERA for dtype, n in zip(DTYPES, tflops, strict=True) if n}
            return Peak(device_name, flops, gb_per_s * _GIGA)
    return None
