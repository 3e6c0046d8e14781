"""Tells a job that has stopped making steps, and what it waits for. Works from heartbeats alone."""
