"""Listens to torch for whatever may mark a step. Each hook calls a listener's guarded methods."""
