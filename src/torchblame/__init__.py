"""git blame for PyTorch training time and memory."""

from torchblame._version import __version__

__all__ = ["__version__"]
