"""Launching and guarding mlx-lm's trainer."""
