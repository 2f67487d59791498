"""Keeps an epoch going past dead workers and bad samples. `replay` and `samples` run in a worker."""
