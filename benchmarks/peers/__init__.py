"""Other ways to load batches in parallel. Each gives a job's batches in order, every epoch."""
