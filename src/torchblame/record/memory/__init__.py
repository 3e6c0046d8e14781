"""What memory is in use, and what for."""
