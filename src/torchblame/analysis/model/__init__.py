"""The typed tables and results that analyses hand to each other."""
