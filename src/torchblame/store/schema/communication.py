"""What passed between ranks."""

TABLES: dict[str, dict[str, str]] = {
    # `ranks` is a JSON list of the members' ranks in the whole job.
    "groups": {"name": "string", "backend": "string", "ranks": "string"},
    # One row for each collective, send or receive. `time_ns` is inside the operator that issued it.
    "collectives": {
        "thread": "int64",
        "time_ns": "int64",
        "name": "int32",  # names: "allreduce", "send"
        "group": "int32",  # names: as in `groups`
        "sequence": "int64",  # its number in the group, the same on every member
        "peer": "int32",  # of a send or a receive: the other's rank in the whole job
        "bytes": "int64",
    },
}
