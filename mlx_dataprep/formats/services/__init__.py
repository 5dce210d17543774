"""Adapters for what services export. Each turns its rows into messages for a reader or a joiner in `formats`.

An export holds much that is no training data. An adapter raises `LeftOut` for that, or counts it in `omitted`.
"""
