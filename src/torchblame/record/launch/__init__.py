"""Starts a program, finds its import of torch, and summarises it at the end."""
