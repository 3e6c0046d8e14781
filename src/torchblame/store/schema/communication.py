"""What passed between ranks."""

TABLES: dict[str, dict[str, str]] = {
    # `ranks` is a JSON list of the members' ranks in the whole job.
    "groups": {"name": "string", "backend": "string", "ranks": "string"},
    # One row for each collective, send or receive. `time_ns` is inside the operator that issued it,
    # or just before it. `thread` is NONE where it is one of autograd's.
    "collectives": {
        "thread": "int64",
        "time_ns": "int64",
        "name": "int32",  # names: "allreduce", "send"
        "group": "int32",  # names: as in `groups`
        # Its number in the group, the same on every member. In a recording, a send or a receive is
        # numbered among those from its sender to its receiver.
        "sequence": "int64",
        "peer": "int32",  # of a send or a receive: the other's rank in the whole job
        "bytes": "int64",
    },
}
