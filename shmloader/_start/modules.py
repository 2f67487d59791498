"""What every worker that does not fork has to import, whatever its dataset is."""

WORKER_MODULES = [
    *("torch", "numpy.random", "shmloader._worker.main", "shmloader._start.methods"),
    "shmloader._dataset.segment",
]
