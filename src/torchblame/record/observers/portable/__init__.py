"""The recorder that needs no compiler: torch's profiler for operators, and our own line events."""
