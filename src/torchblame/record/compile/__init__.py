"""What torch.compile does, and the lines behind its kernels."""
