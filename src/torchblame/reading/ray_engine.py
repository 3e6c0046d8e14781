"""Runs one task for each rank on Ray: on the cluster at `RAY_ADDRESS`, or else on a local one."""

import contextlib
import dataclasses
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from unittest import mock

from torchblame.errors import TorchblameError
from torchblame.importers.discovery import TraceGroup
from torchblame.importers.parsing.source import Progress

T = TypeVar("T")

# Ray reads these on import. The second makes it bind to loopback, on Linux too.
_LOCAL_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_OBJECT_STORE_BYTES = 512 << 20


def map_on_ray(
    function: Callable[..., T],
    groups: Sequence[TraceGroup],
    arguments: tuple[Any, ...],
    advance: Progress,
) -> list[T]:
    with _cluster() as ray:
        task = ray.remote(_returning_errors)
        sizes = {task.remote(function, _absolute(g), *arguments): g.size for g in groups}
        results, pending = {}, list(sizes)
        while pending:
            [done], pending = ray.wait(pending)
            try:
                results[done] = ray.get(done)
            except ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                raise _failed(f"a Ray task failed: {cause}") from error
            if isinstance(results[done], TorchblameError):
                raise results[done]
            advance(sizes[done])
        return [results[reference] for reference in sizes]


def _returning_errors(function: Callable[..., T], *arguments: Any) -> T | TorchblameError:
    try:
        return function(*arguments)
    except TorchblameError as error:  # Ray would wrap it in a class of its own
        return error


def _absolute(group: TraceGroup) -> TraceGroup:
    return dataclasses.replace(group, files=[path.absolute() for path in group.files])


@contextlib.contextmanager
def _cluster() -> Iterator[Any]:
    address = os.environ.get("RAY_ADDRESS") or "local"
    with mock.patch.dict(os.environ, _LOCAL_SETTINGS if address == "local" else {}):
        ray = _import_ray()
        if ray.is_initialized():
            yield ray
            return
        try:
            _connect(ray, address)
        except (OSError, RuntimeError, ValueError) as error:
            raise _failed(f"cannot use the Ray cluster at {address}: {error}") from error
        try:
            yield ray
        finally:
            ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address != "local":
        ray.init(address, **quiet)
        return
    # Even with no dashboard and no usage reports, Ray (2.61) starts its API server, which asks the
    # clouds' metadata addresses where it is running. Tasks don't need that server.
    node = importlib.import_module("ray._private.node").Node
    with mock.patch.object(node, "start_api_server", lambda self, **options: None):
        ray.init(
            address,
            include_dashboard=False,
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address="127.0.0.1",
            **quiet,
        )


def _import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise TorchblameError(
            "ray-missing",
            "--engine ray needs Ray. Install it with `pip install ray`, or leave the option out "
            "to use a process pool.",
        ) from error


def _failed(cause: str) -> TorchblameError:
    return TorchblameError(
        "ray-failed",
        f"{cause.rstrip('.')}. Every node needs this version of torchblame, and the traces at the "
        "same path. Without --engine, they are read on this machine.",
    )
