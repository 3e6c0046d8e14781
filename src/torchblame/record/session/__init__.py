"""The life of one recording in one process."""
