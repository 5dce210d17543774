"""From a batch to a loss and its figures, and the cheaper steps that give the same numbers."""
