"""What is known of the whole run, between windows too."""

TABLES: dict[str, dict[str, str]] = {}
