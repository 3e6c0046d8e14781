"""Figures drawn from a `Run` for its views, which choose and format them but compute none.

Times and counts here are per step, or for all of a trace that marks no steps.
"""
