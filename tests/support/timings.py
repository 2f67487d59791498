"""What the stopwatch would record of a job with given costs, so that no host's speed decides."""

from collections import Counter

import numpy as np

from shmloader._compat.iterator import LoaderArguments
from shmloader._slowest import Note
from shmloader._stats.counters import Reading
from shmloader._stats.history import Record
from shmloader._stats.stopwatch import RECENT


def recorded(
    *,
    workers=2,
    batches=100,
    io=0.0,
    cpu=0.0,
    core_wait=0.0,
    collate=0.0,
    sending=1e-5,
    receiving=1e-5,
    step=1e-4,
    sampler=1e-6,
    startup=0.0,
    lost=0.0,
    totals=None,
    notes=(),
    worker_cores=0,
    prefix="",
    streamed=False,
    **arguments,
):
    """One epoch of batches of one sample. `startup` is in seconds, and other times are for a batch.

    `io`, `step` and `lost` may have a value for each batch. `totals` are added to the record's.
    """
    io, step, lost = (np.broadcast_to(it, batches).tolist() for it in (io, step, lost))
    arguments = LoaderArguments(workers, **{"prefetch": 2 * bool(workers)} | arguments)
    samples = [it + cpu + core_wait for it in io]
    now, waited, tasks = startup, 0.0, []
    free_at, asked_at = [now] * workers, [now] * (workers * arguments.prefetch)
    for number in range(batches):
        seconds = samples[number] + collate + sending
        start = max(free_at[number % workers], asked_at[number]) if workers else now
        tasks.append((start + lost[number], seconds))
        if workers:
            free_at[number % workers] = sum(tasks[-1])
        wait = max(sum(tasks[-1]) - now, 0) + receiving
        waited += wait
        asked_at.append(now := now + wait + sampler)
        now += step[number]

    sums = Counter(epochs=1, batches=batches, steps=batches, tasks=batches, lost=sum(lost))
    sums.update(step=sum(step), waited=waited, sampler=sampler * batches, startup=startup)
    sums.update(samples=sum(samples), samples_probed=sum(samples), samples_io=sum(io))
    each = {"collate": collate, "collate_probed": collate, "samples_core_wait": core_wait}
    each |= {"sending": sending, "receiving": receiving}
    sums.update({name: seconds * batches for name, seconds in each.items()})
    sums.update(totals)
    slow = [Note(sum(tasks[index]), samples[index], str(index)) for index in range(batches)]
    record = Record(
        totals=sums,
        notes=[*slow, *notes],
        arguments=arguments,
        latest=sums,
        epoch=batches,
        steps=step[-RECENT:],
        tasks=sorted(tasks)[-RECENT:],
        worker_cores=worker_cores,
        prefix=prefix,
    )
    counts = Counter({"streamed" if streamed else "copied": batches, "bytes": batches << 20})
    return Reading(record, counts, restarts=0, replaced=(), worker_bytes=100 << 20, mark=None)
