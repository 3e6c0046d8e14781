"""From the loop's hooks to step boundaries, and from those to the schedule."""
