"""What a run will cost, and whether its settings and the machine allow it."""
