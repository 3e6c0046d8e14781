"""Where the whole run went, from the pulse."""
