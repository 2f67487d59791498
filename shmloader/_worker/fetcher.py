"""Our fetcher: the object that the worker loop asks for each batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shmloader import _core
from shmloader._codec.odd_sample import describe_odd_sample
from shmloader._codec.pickler import reducers_are_usual
from shmloader._codec.sample_errors import SampleError
from shmloader._compat import worker_loop
from shmloader._compat.collate import default_collate
from shmloader._compat.messages import ExceptionWrapper
from shmloader._errors import ShmLoaderError
from shmloader._worker.samples import Relayed, SampleLoader


@dataclass
class Fetching:
    """What the fetchers of one worker share with its queues."""

    endpoint: _core.WorkerEndpoint
    worker: int
    samples: SampleLoader
    # Stands in for default_collate, and makes bare leaves. None if other code sees the batches.
    collate_to_send: Callable[[Any], Any] | None
    is_required: bool  # Whether an option needs to know of each sample.
    # The last error, which is to be sent in place of the worker loop's account of it.
    error: SampleError | None = None

    def own_error(self, data: Any) -> Any:
        """Our account of an error that the worker loop has caught, or else `data`."""
        error, self.error = self.error, None
        if error and isinstance(data, ExceptionWrapper) and data.exc_type is Relayed:
            return error
        # Other code may have caught our error, and then raised another.
        if error and isinstance(data, ExceptionWrapper) and data.exc_msg.endswith(error.last_line):
            error.exc_msg = data.exc_msg
            return error
        return data

    def install(self) -> None:
        worker_loop.on_new_fetcher(functools.partial(_adopt, self, functools.cache(self._subclass)))

    def _subclass(self, base: Any, is_ours_alone: bool) -> type:
        fetch = _fetch_from_stream if worker_loop.reads_a_stream(base) else _fetch_by_index
        torchs_fetch = worker_loop.fetch_that_only_returns(base)
        fetching, quick_collate = self, self.collate_to_send if is_ours_alone else None

        class Fetcher(base):  # type: ignore[misc]
            def fetch(self, indices: Any) -> Any:
                collate = self.collate_fn
                # Checked for each batch, as a profiler can patch a fetcher at any time.
                if base.fetch is not torchs_fetch:
                    if not fetching.is_required:
                        return super().fetch(indices)
                elif (
                    collate is default_collate
                    and Fetcher.fetch is own_fetch
                    and reducers_are_usual()
                ):
                    is_patched = "fetch" in self.__dict__
                    collate = collate if is_patched else quick_collate or collate
                return fetch(fetching, self, base, indices, collate)

        own_fetch = Fetcher.fetch
        return Fetcher


def _adopt(fetching: Fetching, subclass_of: Any, fetcher: Any, is_ours_alone: bool) -> None:
    if worker_loop.is_torchs_fetcher(fetcher):
        fetcher.__class__ = subclass_of(fetcher.__class__, is_ours_alone)
        is_stream = worker_loop.reads_a_stream(type(fetcher))
        fetching.samples.begin_epoch(
            fetcher.dataset, fetcher.collate_fn, fetcher.auto_collation, is_stream
        )
    elif fetching.is_required:
        raise ShmLoaderError(
            "max_restarts, max_bad_samples, sample_timeout and seed need torch's own fetcher, but "
            f"other code has replaced it with a {type(fetcher).__qualname__}"
        )


def _fetch_by_index(fetching: Fetching, fetcher: Any, base: Any, indices: Any, collate: Any) -> Any:
    try:
        samples = fetching.samples.load(fetcher.dataset, indices)
    except Exception:
        fetching.error = fetching.samples.error(indices)
        raise
    # A collate function may sort its list.
    in_order = samples.copy() if type(samples) is list else samples
    if seeder := fetching.samples.seeder:
        seeder.before_collate()
    try:
        batch = collate(samples)
    except Exception as error:
        odd = describe_odd_sample(error, in_order, lambda: fetching.samples.loaded(indices))
        fetching.error = SampleError(fetching.worker, odd and f"While collating, where {odd}")
        raise
    if fetching.samples.must_load_again():
        return _fetch_by_index(fetching, fetcher, base, indices, collate)
    if fetcher.collate_fn is default_collate and type(samples) is list:
        fetching.samples.spent.keep(samples, fetching.endpoint.batch_bytes())
    return batch


def _fetch_from_stream(
    fetching: Fetching, fetcher: Any, base: Any, indices: Any, collate: Any
) -> Any:
    usual, endpoint, meter = fetcher.collate_fn, fetching.endpoint, fetching.samples.meter

    def ours(samples: Any) -> Any:
        endpoint.end_sample()
        meter.end()
        return collate(samples)

    fetcher.collate_fn = ours
    meter.begin()
    if fetching.is_required and fetcher.auto_collation:
        indices = endpoint.track(indices)
    elif fetching.is_required:
        endpoint.begin_sample(0)
    try:
        return base.fetch(fetcher, indices)
    except Exception as error:
        endpoint.end_sample()
        if not isinstance(error, StopIteration):
            fetching.error = SampleError(fetching.worker, "")
        raise
    finally:
        if fetcher.collate_fn is ours:
            fetcher.collate_fn = usual
