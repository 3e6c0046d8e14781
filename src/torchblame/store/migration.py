"""Brings the description of a process in an older format up to date. Light, for the launcher."""

FORMAT_VERSION = 2


def upgraded(description: dict[str, object]) -> dict[str, object]:
    """`process.json` as today's format would have it. Tables need nothing: see `reader`."""
    if description.get("format") != 1:
        return description
    return {"run_id": description.get("launch", ""), **description, "format": FORMAT_VERSION}
