"""Turns torch.profiler (Kineto) traces into the tables of a recording."""
