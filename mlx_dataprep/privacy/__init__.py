"""Finds and redacts secrets and personal data in texts and records.

`scanner` looks through a text's `wrapping`, and runs a set of finders on what is left. Every finder takes linear time:
a pattern either consumes the run of characters that it scans, or scans a bounded one.
"""
