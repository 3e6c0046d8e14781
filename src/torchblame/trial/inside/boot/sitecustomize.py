"""Python imports this at start-up, because `torchblame try` puts its folder on PYTHONPATH."""

import importlib
import importlib.util
import os
import sys


def _boot() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if sys.version_info >= (3, 11) and importlib.util.find_spec("torchblame"):
        importlib.import_module("torchblame.trial.inside.startup").arm()

    # The environment may have a sitecustomize of its own, which this one has hidden.
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


_boot()
