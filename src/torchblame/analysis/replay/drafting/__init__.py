"""Turns one process's events into the graphs of a few of its steps."""
