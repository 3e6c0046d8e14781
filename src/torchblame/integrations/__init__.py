"""Thin adapters over the public API, one module a framework."""
