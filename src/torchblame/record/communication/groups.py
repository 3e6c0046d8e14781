"""The process groups that this rank is in."""

import sys
from typing import Any

from torchblame.record.hooking.shield import suppress
from torchblame.store.group_state import Group


def members_by_group() -> dict[Any, dict[int, int]]:
    """For each group, a map from a member's rank in the whole job to its rank in the group."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return getattr(world, "pg_group_ranks", {})


def list_groups() -> list[Group]:
    """One for each backend of each group. `started` is torch's own count, which asks no rank."""
    found: dict[tuple[str, str], Group] = {}
    for group, members in list(members_by_group().items()):
        # A subclass's methods are the program's code, which is not ours to run.
        if type(group) is not sys.modules["torch.distributed"].ProcessGroup:
            continue
        with suppress(RuntimeError, AttributeError):  # being destroyed
            for backend in map(group._get_backend, group._device_types):
                name, kind = group.group_name, backend.name()
                found[name, kind] = one = Group(name=name, backend=kind, ranks=sorted(members))
                with suppress(RuntimeError, AttributeError):  # it doesn't count
                    one.started = backend._get_sequence_number_for_group()
    return list(found.values())
