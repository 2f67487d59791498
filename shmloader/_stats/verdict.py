"""Names a loader's bottleneck, and the changes that would cure it, each with its gain."""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace

from shmloader._slowest import slowest_of
from shmloader._stats import Bottleneck, describe_sample, format_time
from shmloader._stats.advice import WORTH_A_CHANGE, Advice, Change, Finding
from shmloader._stats.model import Model, cheapest

# A loop that waits for less of its time has nothing to gain.
_NEGLIGIBLE_SHARE = 0.1
_UNEVEN = 1.15


def judge(model: Model, is_streamed: bool) -> Advice:
    """`is_streamed` says whether batches found no room in shared memory."""
    times = model.times
    share = 1 - times.step / times.total
    waits = f"the trainer waits {share:.0%} of its time"
    if share < _NEGLIGIBLE_SHARE:
        return Advice(
            "training",
            f"The loader keeps up: {waits}. The training step is the bottleneck, so speed that "
            "up, and expect little from any change to the loader.",
        )
    first, seed = None, _seed(model).advice(times.total)
    for finding in filter(None, _findings(model, waits, is_streamed)):
        if advice := finding.advice(times.total):
            more = [seed.text] if seed else []
            return replace(advice, text=" ".join([advice.text, *more, *_cache(model, advice)]))
        first = first or finding
    if seed:
        return replace(seed, text=f"The workers are the bottleneck: {waits}. {seed.text}")
    no_cure = "no single change to the loader is likely to gain a tenth"
    if first and share >= 0.5:
        return Advice(first.bottleneck, f"{first.text}. But {no_cure}.")
    return Advice(
        "training", f"Most of the time goes to the training step: {waits}, but {no_cure}."
    )


def _seed(model: Model) -> Finding:
    text = "Some workers are idle while the trainer waits for another"
    change = (
        "If a sample depends only on its index and its random draws, pass seed= so that any free "
        "worker loads any sample"
    )
    return Finding("straggler", text, [Change(change, model.gain_by_a_seed(), {"seed": 0})])


def _cache(model: Model, advice: Advice) -> list[str]:
    now = model.now
    is_repeated = model.record.totals["epochs"] > 1 and not model.arguments.is_stream
    if advice.bottleneck == "cpu" and is_repeated and now.cpu > (now.work + now.trainer_cpu) / 2:
        return ["If each epoch decodes the same files, shmloader.SharedCache can do that once."]
    return []


def _findings(model: Model, waits: str, is_streamed: bool) -> Iterator[Finding | None]:
    """What takes most of the trainer's wait comes first."""
    times = model.times

    def of_workers() -> Iterator[Finding | None]:
        yield _bound_to_few_cores(model, waits)
        yield _too_many_threads(model, waits)
        yield _straggler(model, waits)
        yield _bursts(model, waits)
        yield _transport(model, waits, is_streamed)
        yield _loading(model, waits)

    parts: list[tuple[float, Iterable[Finding | None]]] = [
        (times.startup, [_startup(model, waits)]),
        (times.sampler, [_sampler(model, waits)]),
        (model.lost, [_deaths(model, waits)]),
        (times.waiting - model.lost, of_workers()),
    ]
    for _, findings in sorted(parts, key=lambda part: -part[0]):
        yield from findings


def _startup(model: Model, waits: str) -> Finding:
    seconds = model.times.startup
    text = (
        f"Worker start-up is the bottleneck: {waits}, and {format_time(seconds)} of that is for "
        "workers to start and end"
    )
    if model.arguments.persistent:
        return Finding("startup", f"{text}, which is paid once", [])
    # The first epoch's workers have to start in any case.
    epochs, settings = model.record.latest["epochs"], {"persistent_workers": True}
    change = f"Set {model.record.prefix}persistent_workers=True"
    if epochs > 1:
        gain = model.gain_by_saving(seconds * (epochs - 1) / epochs)
        return Finding("startup", text, [Change(change, gain, settings)])
    change += " if there are more epochs"
    return Finding("startup", text, [Change(change, model.gain_by_saving(seconds), settings, True)])


def _sampler(model: Model, waits: str) -> Finding:
    now, seconds = model.now, format_time(model.times.sampler)
    text = f"The sampler is the bottleneck: {waits}, and {seconds} of that is for indices"
    change = "Work out the order ahead of the epoch, or with whole-array operations"
    gain = model.gain(sampler=0.0, trainer_cpu=max(now.trainer_cpu - now.sampler, 0))
    return Finding("sampler", text, [Change(change, gain)])


def _deaths(model: Model, waits: str) -> Finding | None:
    deaths, timeouts = model.record.latest["deaths"], model.record.latest["timeouts"]
    if not model.lost:
        return None
    lost, gain = f"{format_time(model.lost)} of that", model.gain_by_saving(model.lost)
    if not timeouts:
        text = f"Restarts are the bottleneck: {waits}, and {lost} is for workers that died"
        text += f" ({deaths} in all)" * bool(deaths)
        change = "Remove the cause of the deaths, which the log gives"
        return Finding("startup", text, [Change(change, gain)])
    text = (
        f"Samples that hang are the bottleneck: {waits}, and {lost} is for "
        f"{_count(timeouts, 'timeout')} and {_count(deaths, 'restart')}"
    )
    if hung := slowest_of(note for note in model.notes if note.timed_out):
        names = [describe_sample(note.sample) for note in sorted(hung)]
        text += f". sample_timeout was reached at {' and at '.join(names[:3])}"
        text += ", among others" * (len(names) > 3)
    return Finding("straggler", text, [Change("Repair or remove the samples that hang", gain)])


def _count(count: float, noun: str) -> str:
    return f"{round(count, 2):g} {noun}{'s' * (count != 1)}"


def _kind_of_work(model: Model) -> Bottleneck:
    parts = _parts_of_loading(model)
    # Where the system does not report waits for a core, those look like I/O.
    if model.is_core_bound:
        del parts["io"]
    return max(parts, key=parts.__getitem__)


def _parts_of_loading(model: Model) -> dict[Bottleneck, float]:
    now, times = model.now, model.times
    in_collate = now.io * times.collate_io / (times.io + times.collate_io or 1)
    return {"cpu": now.cpu, "io": now.io - in_collate, "collate": now.collate + in_collate}


def _bound_to_few_cores(model: Model, waits: str) -> Finding | None:
    now, variable = model.now, model.host.binding_variable
    if not variable or now.worker_cores >= now.cores:
        return None
    text = (
        f"The workers are the bottleneck: {waits}, and {variable} has bound all of them to "
        f"{_count(now.worker_cores, 'core')} of the {now.cores:g}"
    )
    change = Change(f"Unset {variable}", model.gain(worker_cores=now.cores))
    return Finding(_kind_of_work(model), text, [change])


def _too_many_threads(model: Model, waits: str) -> Finding | None:
    now, latest = model.now, model.record.latest
    queued, busy = latest["threads_queued"], latest["threads_ran"] + latest["threads_queued"]
    threads = busy / (latest["threads_watched"] or math.inf)
    if threads < 1.5 or threads * now.workers < 1.25 * now.worker_cores or queued < busy / 4:
        return None
    text = (
        f"The workers' threads wait for cores: {waits}, and {_count(now.workers, 'worker')} with "
        f"about {threads:.0f} busy threads each share {_count(now.worker_cores, 'core')}. BLAS and "
        "OpenCV start a thread for each core in every worker"
    )
    change = "Start the job with OMP_NUM_THREADS=1, and call cv2.setNumThreads(1) if you use OpenCV"
    # Threads that spin as they wait for each other look like threads at work.
    most = model.gain_by_saving(model.times.waiting - model.lost)
    kind: Bottleneck = "collate" if _kind_of_work(model) == "collate" else "cpu"
    return Finding(kind, text, [Change(change, most, is_bound=True)])


def _more_workers(model: Model) -> list[Change]:
    now, prefix = model.now, model.record.prefix
    workers, gain = cheapest(model.gains_by_workers())
    if workers <= now.workers:
        return []
    text, settings = f"Raise {prefix}num_workers to {workers}", {"num_workers": workers}
    if not now.workers:
        text += f" with {prefix}persistent_workers=True"
        settings["persistent_workers"] = True
    if model.arguments.is_stream:
        text += ", if the stream is shared out among its workers"
    if workers > math.ceil(now.cores) and not model.host.reports_waits:
        text += ", unless that time is really a wait for cores that other jobs use"
    return [Change(text, gain, settings)]


def _more_prefetch(model: Model, why: str = "", within: float = 1.05) -> list[Change]:
    if not model.now.workers:
        return []
    prefetch, gain = cheapest(model.gains_by_prefetch(), within)
    text = f"Raise {model.record.prefix}prefetch_factor to {prefetch}{why}"
    return [Change(text, gain, {"prefetch_factor": prefetch})]


def _straggler(model: Model, waits: str) -> Finding | None:
    now, times = model.now, model.times
    slowest = slowest_of(note for note in model.notes if not note.timed_out)
    seconds, load = slowest[0].seconds if slowest else 0.0, now.work + now.io
    usual, waiting = statistics.median(now.tasks), times.waiting - model.lost
    waiting_in_an_epoch = waiting * min(now.epoch / model.batches, 1)
    one_sample = seconds > 5 * usual * load and seconds > 0.3 * waiting_in_an_epoch
    is_uneven = (
        now.io + now.cpu >= now.collate + now.sending and model.gain(tasks=(1.0,)) >= _UNEVEN
    )
    if not one_sample and not is_uneven:
        return None
    text = f"Slow samples are the bottleneck: {waits}"
    if slowest:
        text += (
            f", and the slowest, {describe_sample(slowest[0].sample)}, takes {format_time(seconds)}"
        )
    edit = "Make the slowest samples as quick as the rest"
    if one_sample and max(now.tasks) * load < seconds / 2:
        # Its task is not among the latest, so a replay says nothing of it.
        gain = model.gain_by_saving(min(seconds - usual * load, waiting))
        return Finding("straggler", text, [Change(edit, gain)])
    # As if no task took longer than the median one.
    share = statistics.fmean(min(task, usual) for task in now.tasks)
    evened = Change(edit, model.gain(tasks=(1.0,), cpu=now.cpu * share, io=now.io * share))
    prefetch = _more_prefetch(model, ", so that other workers go on meanwhile")
    return Finding("straggler", text, [*prefetch, *_more_workers(model), evened])


def _bursts(model: Model, waits: str) -> Finding | None:
    if not model.now.workers or model.gain(steps=(1.0,)) < WORTH_A_CHANGE:
        return None
    text = (
        f"The training loop takes its batches in bursts, as with gradient accumulation: {waits}, "
        "though the workers are idle in between"
    )
    return Finding("training", text, _more_prefetch(model, within=1.02))


def _transport(model: Model, waits: str, is_streamed: bool) -> Finding | None:
    now, times, arguments = model.now, model.times, model.arguments
    waiting = times.waiting - model.lost
    if arguments.pins and now.seconds() * model.batches < 0.6 * model.running:
        text = f"Pinning is the bottleneck: {waits}, though the workers keep up"
        edit = "Halve the batches' bytes, as with a smaller dtype"
        return Finding("transport", text, [Change(edit, model.gain_by_saving(waiting / 2))])
    loading = now.cpu + now.io + now.collate
    if not arguments.workers or (now.sending <= loading and times.receiving <= waiting / 2):
        return None
    halved = {"sending": now.sending / 2, "receiving": now.receiving / 2}
    gain = model.gain(trainer_cpu=max(now.trainer_cpu - now.receiving / 2, 0), **halved)
    text = f"Sending is the bottleneck: {waits}"
    if is_streamed:
        change = "Batches do not fit the segment. Raise ring_bytes, or leave it unset"
        return Finding("transport", text, [Change(change, gain, {"ring_bytes": None})])
    if now.receiving < 200e-6 > now.sending:
        edit = "Batches are tiny. Send half as many, each twice the size"
    else:
        edit = "Send half as many Python objects, or collate into shmloader.empty()"
    return Finding("transport", text, [*_more_workers(model), Change(edit, gain)])


def _loading(model: Model, waits: str) -> Finding:
    now, kind = model.now, _kind_of_work(model)
    part = _parts_of_loading(model)[kind] / (now.work + now.io or 1)
    doing, cost = {
        "io": ("waiting for I/O", "the time for I/O, as with a local copy"),
        "cpu": ("samples on the CPU", "each sample's CPU time, as by resizing files beforehand"),
        "collate": (
            "the collate function",
            "the collate function's time, as with whole-array operations",
        ),
    }[kind]
    subject = "The workers are" if now.workers else "Loading is"
    text = f"{subject} the bottleneck: {waits}, and {part:.0%} of loading is {doing}"
    more = [change for change in _more_workers(model) if change.gain >= WORTH_A_CHANGE]
    if not more and model.is_core_bound:
        text += f". More workers will not help, as this rank has {_count(now.worker_cores, 'core')}"
        if now.workers >= 2 * (enough := cheapest(model.gains_by_workers())[0]):
            text += f", and {enough} would be as fast"
    halved = Change(f"Halve {cost}", model.gain(**{kind: getattr(now, kind) / 2}))
    return Finding(kind, text, more or [halved])
