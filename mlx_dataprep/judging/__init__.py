"""Applies the rules to single rows, and the user's flags to their faults."""
