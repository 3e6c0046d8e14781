"""Moved to `model.flops`."""

from torchblame.analysis.model.flops import op_flops

__all__ = ["op_flops"]
