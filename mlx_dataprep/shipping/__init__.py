"""Writes an adapter in another runtime's format, and proves that the result is the same model.

Each module of `writers` is one format. `shipper` runs a writer, and publishes its folder only if `proof` passes.
"""
