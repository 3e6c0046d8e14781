"""Tells one place in the program from another."""

import os
from types import FrameType

import torch

import torchblame

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_PASSED_OVER = (TORCH_FOLDER, os.path.dirname(torchblame.__file__) + os.sep)

Site = tuple[int, int]


def caller_outside_torch(frame: FrameType) -> FrameType:
    while frame.f_code.co_filename.startswith(_PASSED_OVER) and frame.f_back:
        frame = frame.f_back
    return frame


def site_of(frame: FrameType) -> Site:
    """By line, since a call's offset changes when Python specialises it."""
    return id(frame.f_code), frame.f_lineno
