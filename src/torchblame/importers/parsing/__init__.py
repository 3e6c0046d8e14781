"""From the bytes of a trace to plain numbers. It needs no Polars, so it starts quickly."""
