"""Frozen copies: writing, manifest and verification."""
