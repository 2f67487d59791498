"""Keeps an epoch going past dead workers and bad samples. Workers run `replay` and `samples`."""
