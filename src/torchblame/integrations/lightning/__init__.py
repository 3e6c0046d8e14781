"""`Trainer(profiler=BlameProfiler())` for Lightning."""

from torchblame.integrations.lightning.profiler import BlameProfiler

__all__ = ["BlameProfiler"]
