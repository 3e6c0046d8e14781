"""The probe: runs in every Python process of a trial, to apply a fix and to time steps."""
