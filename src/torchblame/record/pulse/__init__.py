"""Follows the whole run at a low rate: stacks, resident memory and a heartbeat."""
