"""Raw rows of any shape, turned into the rows that mlx-lm reads."""
