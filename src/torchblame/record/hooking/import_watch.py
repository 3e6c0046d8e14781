"""Acts as soon as a module has been imported, without importing it any sooner."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, action: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that calls the watch off."""
    watcher = _Watcher(name, action)
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.cancel


class _Watcher:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        # The spec may be only a probe, so the watch ends when the module has really run.
        def execute_then_act(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action()

        loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
