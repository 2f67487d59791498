"""Drives torch's iterator: its queues, its tasks and its `next()`."""
