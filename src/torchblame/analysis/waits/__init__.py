"""Follows a wait to what it waits for."""
