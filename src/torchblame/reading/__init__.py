"""Finds recordings and traces, and hands them to the analyses."""
