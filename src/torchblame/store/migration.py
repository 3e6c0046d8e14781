"""Brings the description of a process in an older format up to date. Light, for the launcher."""

FORMAT_VERSION = 2


def upgraded(description: dict[str, object]) -> dict[str, object]:
    """`process.json` as today's format would have it. Tables need nothing: see `reader`."""
    if description.get("format") != 1:
        return description
    added: dict[str, object] = {"run_id": description.get("launch", "")}
    if description.get("recorder") == "native":
        added["op_overhead_ns"] = (300, 1000)
    return added | description | {"format": FORMAT_VERSION}
