"""The trainer's process: the loop, its batches and its guards."""
