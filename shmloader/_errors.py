"""The exceptions that shmloader raises."""


class ShmLoaderError(RuntimeError):
    """The base of every error that shmloader raises."""

    __module__ = "shmloader"


class SegmentError(ShmLoaderError):
    """The host cannot give the shared memory that was asked for, or a segment is corrupt."""

    __module__ = "shmloader"


class SerializationError(ShmLoaderError):
    """A batch, or its indices, cannot cross between processes. Later batches still arrive."""

    __module__ = "shmloader"


class WorkerDiedError(ShmLoaderError):
    """A worker process ended without having been told to."""

    __module__ = "shmloader"
