"""What the GPU does, for both observers."""
