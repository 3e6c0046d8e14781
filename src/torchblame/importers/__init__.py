"""Turns another tool's trace into the recording's tables."""
