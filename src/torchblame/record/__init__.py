"""Watches a running program. Never imports Polars."""
