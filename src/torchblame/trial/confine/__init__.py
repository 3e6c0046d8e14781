"""Runs a command where it can change nothing that lasts, and ends all that it starts."""
