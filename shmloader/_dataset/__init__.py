"""How a dataset reaches a worker that does not fork."""
