"""The two ways to see operators, Python time and allocations."""
