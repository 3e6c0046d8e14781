"""The work that operators did, the time that it took, and how near that is to the peak."""
