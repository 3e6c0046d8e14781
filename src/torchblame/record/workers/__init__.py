"""Recording inside DataLoader workers."""
