"""Pure functions over the tables."""
