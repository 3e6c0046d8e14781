"""torch's own profiler, Kineto, as both recorders use it."""
