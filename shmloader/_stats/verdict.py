"""Names a loader's bottleneck, the one change that would help most, and the gain to expect."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from shmloader._os import cores
from shmloader._stats import Bottleneck
from shmloader._stats.model import Model, cheapest

# A loop that waits for less of its time has nothing to gain.
_NEGLIGIBLE_SHARE = 0.1
_WORTH_A_CHANGE = 1.1
_UNEVEN = 1.15


@dataclass(frozen=True)
class Advice:
    bottleneck: Bottleneck | None
    text: str
    gain: float = 1.0
    settings: dict[str, Any] = field(default_factory=dict)  # For make_loader, if they are the cure.


def _advise(
    bottleneck: Bottleneck, finding: str, change: str, gain: float, **settings: Any
) -> Advice:
    text = f"{finding}. {change}, and expect about {gain:.{1 if gain >= 1.25 else 2}f}x the speed."
    return Advice(bottleneck, text, gain, settings)


def judge(model: Model, slowest: dict[Any, float], is_streamed: bool) -> Advice:
    """`is_streamed` says whether batches found no room in shared memory."""
    times = model.times
    share = 1 - times.step / times.total
    waits = f"the trainer waits {share:.0%} of its time"
    if share < _NEGLIGIBLE_SHARE:
        return _keeps_up(waits)
    if times.startup >= max(times.waiting, times.sampler):
        return _startup(model, waits)
    if times.sampler >= times.waiting:
        change = "Work out the order ahead of the epoch, or with whole-array operations"
        gain = model.gain(
            sampler=0.0, trainer_cpu=max(model.now.trainer_cpu - model.now.sampler, 0)
        )
        return _advise(
            "sampler", f"The sampler is the bottleneck: {waits}, mostly for indices", change, gain
        )
    advice = (
        _bound_to_few_cores(model, waits)
        or _straggler(model, waits, slowest)
        or _bursts(model, waits)
        or _transport(model, waits, is_streamed)
        or _loading(model, waits)
    )
    return _keeps_up(waits) if advice.gain < _WORTH_A_CHANGE and share < 0.5 else advice


def _keeps_up(waits: str) -> Advice:
    return Advice(
        "training",
        f"The loader keeps up: {waits}. The training step is the bottleneck, so speed that up, "
        "and expect little from any change to the loader.",
    )


def _startup(model: Model, waits: str) -> Advice:
    finding = f"Worker start-up is the bottleneck: {waits}, mostly for workers to start and end"
    gain = model.times.total / (model.times.total - model.times.startup)
    if model.arguments.persistent:
        return _advise("startup", finding, "That is paid once, so run for longer", gain)
    change = "Set persistent_workers=True if there are many epochs"
    return _advise("startup", finding, change, gain, persistent_workers=True)


def _kind_of_work(model: Model) -> Bottleneck:
    now = model.now
    parts = _parts_of_loading(model)
    # Where the system does not report waits for a core, those look like I/O.
    if now.core_bound * _WORTH_A_CHANGE > now.seconds():
        del parts["io"]
    return max(parts, key=parts.__getitem__)


def _parts_of_loading(model: Model) -> dict[Bottleneck, float]:
    now, times = model.now, model.times
    in_collate = now.io * times.collate_io / (times.io + times.collate_io or 1)
    return {"cpu": now.cpu, "io": now.io - in_collate, "collate": now.collate + in_collate}


def _bound_to_few_cores(model: Model, waits: str) -> Advice | None:
    now, variable = model.now, model.host.binding_variable
    if not variable or (gain := model.gain(worker_cores=now.cores)) < _WORTH_A_CHANGE:
        return None
    finding = (
        f"The workers are the bottleneck: {waits}, and {variable} has bound all of them to "
        f"{_cores(now.worker_cores)} of the {now.cores:g}"
    )
    return _advise(_kind_of_work(model), finding, f"Unset {variable}", gain)


def _cores(count: float) -> str:
    return f"{count:.3g} core{'s' * (count != 1)}"


def _straggler(model: Model, waits: str, slowest: dict[Any, float]) -> Advice | None:
    now, times = model.now, model.times
    index, seconds = next(iter(slowest.items()), (None, 0.0))
    usual = statistics.median(now.tasks) * (now.work + now.io)
    epoch = now.epoch * (now.step + now.sampler) * times.total / (times.step + times.sampler)
    one_sample = seconds > 5 * usual and seconds > 0.3 * epoch * times.waiting / times.total
    evened = model.gain(tasks=(1.0,))
    if not one_sample and (evened < _UNEVEN or now.io + now.cpu < now.collate + now.sending):
        return None
    finding = f"Slow samples are the bottleneck: {waits}"
    if slowest:
        finding += f", and the slowest, at index {index!r}, takes {seconds:.3g} s"
    prefetch, gain = cheapest(model.gains_by_prefetch())
    if now.workers and gain >= _WORTH_A_CHANGE and not one_sample:
        change = f"Raise prefetch_factor to {prefetch}, so that other workers go on meanwhile"
        return _advise("straggler", finding, change, gain, prefetch_factor=prefetch)
    if not one_sample and not now.workers:
        return None
    # As if no task took longer than the median one.
    tasks = tuple(min(task, statistics.median(now.tasks)) for task in now.tasks)
    share = statistics.fmean(tasks)
    gain = model.gain(tasks=(1.0,), cpu=now.cpu * share, io=now.io * share)
    return _advise("straggler", finding, "Make the slowest samples as quick as the rest", gain)


def _bursts(model: Model, waits: str) -> Advice | None:
    if not model.now.workers or model.gain(steps=(1.0,)) < _WORTH_A_CHANGE:
        return None
    prefetch, gain = cheapest(model.gains_by_prefetch(), within=1.02)
    if gain < _WORTH_A_CHANGE:
        return None
    finding = (
        f"The training loop takes its batches in bursts, as with gradient accumulation: {waits}, "
        "though the workers are idle in between"
    )
    return _advise(
        "training", finding, f"Raise prefetch_factor to {prefetch}", gain, prefetch_factor=prefetch
    )


def _transport(model: Model, waits: str, is_streamed: bool) -> Advice | None:
    now, times, arguments = model.now, model.times, model.arguments
    loading = now.cpu + now.io + now.collate
    replayed = now.seconds() * times.sampler / now.sampler if now.sampler else times.total
    if arguments.pins and replayed < 0.6 * (times.total - times.startup):
        finding = f"Pinning is the bottleneck: {waits}, though the workers keep up"
        gain = times.total / (times.total - times.waiting / 2)
        return _advise(
            "transport", finding, "Halve the batches' bytes, as with a smaller dtype", gain
        )
    if not arguments.workers or (now.sending <= loading and times.receiving <= times.waiting / 2):
        return None
    if is_streamed:
        change = "Batches do not fit the segment. Raise ring_bytes, or leave it unset"
    elif now.receiving < 200e-6 > now.sending:
        change = "Batches are tiny. Send half as many, each twice the size"
    else:
        change = "Send half as many Python objects, or collate into shmloader.empty()"
    halved = {"sending": now.sending / 2, "receiving": now.receiving / 2}
    gain = model.gain(trainer_cpu=max(now.trainer_cpu - now.receiving / 2, 0), **halved)
    return _advise("transport", f"Sending is the bottleneck: {waits}", change, gain)


def _loading(model: Model, waits: str) -> Advice:
    now, kind = model.now, _kind_of_work(model)
    part = _parts_of_loading(model)[kind] / (now.work + now.io or 1)
    doing = {
        "io": "waiting for I/O",
        "cpu": "samples on the CPU",
        "collate": "the collate function",
    }
    subject = "The workers are" if now.workers else "Loading is"
    finding = f"{subject} the bottleneck: {waits}, and {part:.0%} of loading is {doing[kind]}"
    workers, gain = cheapest(model.gains_by_workers())
    if workers > now.workers and gain >= _WORTH_A_CHANGE:
        change, settings = f"Raise num_workers to {workers}", {"num_workers": workers}
        if not now.workers:
            change += " with persistent_workers=True"
            settings["persistent_workers"] = True
        if model.arguments.is_stream:
            change += ", if the stream is shared out among its workers"
        if workers > math.ceil(now.cores) and not cores.reports_waits():
            change += ", unless that time is really a wait for cores that other jobs use"
        return _advise(kind, finding, change, gain, **settings)
    if now.core_bound * _WORTH_A_CHANGE > now.seconds():
        finding += f". More workers will not help, as this rank has {_cores(now.worker_cores)}"
        if now.workers >= 2 * workers:
            finding += f", and {workers} would be as fast"
    what = {
        "io": "the time for I/O, as with a local copy",
        "cpu": "each sample's CPU time, as by resizing files beforehand",
        "collate": "the collate function's time, as with whole-array operations",
    }
    return _advise(
        kind, finding, f"Halve {what[kind]}", model.gain(**{kind: getattr(now, kind) / 2})
    )
