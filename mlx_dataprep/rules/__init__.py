"""The named checks, by stage."""
