"""Takes what was captured to the disk."""
