"""Flags and recipes, merged into one typed value."""
