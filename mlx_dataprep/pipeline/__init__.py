"""The one way through the data: read, parse, render, judge."""
