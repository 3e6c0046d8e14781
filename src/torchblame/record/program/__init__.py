"""Facts about the running program: its rank, sources, threads and models."""
