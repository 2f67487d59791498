"""The verdict on each bottleneck, from given timings. test_measuring.py has the real loaders."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.timings import recorded

from shmloader._slowest import Note
from shmloader._stats.host import Host
from shmloader._stats.profile import Times
from shmloader._stats.summary import advise

HOST = Host(cores=2, free_bytes=64 << 30)


def verdict(host=HOST, **job):
    return advise(recorded(**job), host)


def seconds_of(**job):
    return Times.of(recorded(**job).record.totals).total


def now_and_then(usual, slow, share, batches):
    return np.where(np.random.default_rng(0).random(batches) < share, slow, usual)


def only_at(numbers, seconds, batches=100, usual=0.0):
    return [seconds if number in numbers else usual for number in range(batches)]


PLANTED = {
    "io": ({"io": 0.04}, "Raise num_workers to"),
    "cpu": ({"cpu": 0.04}, "Raise num_workers to 2"),
    "collate": ({"collate": 0.03}, "Raise num_workers to 2"),
    "sampler": ({"sampler": 0.03}, "Work out the order ahead"),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_cost_is_named_with_its_cure(name, workers):
    job, cure = PLANTED[name]
    advice = verdict(workers=workers, **job)
    assert advice.bottleneck == name and cure in advice.text
    assert ("persistent_workers=True" in advice.text) == (not workers and name != "sampler")


def test_the_seconds_saved_are_those_of_following_the_advice():
    job = {"io": 0.04, "step": 0.005, "persistent": True}
    advice, before = verdict(**job), seconds_of(**job)
    after = seconds_of(workers=advice.settings["num_workers"], **job)
    saved, of = re.search(r"which saves ([\d.]+) s of these ([\d.]+) s\.$", advice.text).groups()
    assert (float(saved), float(of)) == pytest.approx((before - after, before), abs=0.02)
    assert advice.settings["num_workers"] > HOST.cores


def test_more_workers_are_advised_only_as_far_as_they_fit_the_memory():
    assert verdict(Host(2, free_bytes=500 << 20), io=0.04).settings == {"num_workers": 4}
    assert "Halve the time for I/O" in verdict(Host(2, free_bytes=0), io=0.04).text


def test_advice_for_more_workers_names_its_conditions():
    assert "if the stream is shared out" in verdict(io=0.04, is_stream=True).text
    assert "really a wait for cores" in verdict(Host(2, None, reports_waits=False), io=0.04).text


def test_waiting_for_a_core_is_not_io():
    advice = verdict(Host(1, None), workers=8, cpu=0.02, core_wait=0.14)
    assert advice.bottleneck == "cpu" and "Halve each sample's CPU time" in advice.text
    assert "this rank has 1 core, and 1 would be as fast" in advice.text


def test_openmps_binding():
    advice = verdict(Host(2, None, "OMP_PROC_BIND"), cpu=0.02, core_wait=0.02, worker_cores=1)
    assert "OMP_PROC_BIND has bound all of them to 1 core of the 2. Unset" in advice.text


@pytest.mark.parametrize(
    ("workers", "ran", "queued", "is_named"),
    [
        (8, 2, 14, True),
        (8, 0.5, 0.5, False),  # One thread each, and other jobs take the cores.
        (2, 2, 2, False),  # Four threads each, which would fit.
        (8, 3, 0.1, False),  # They hardly wait.
    ],
)
def test_threads_that_wait_for_cores(workers, ran, queued, is_named):
    threads = {"threads_watched": 1, "threads_ran": ran, "threads_queued": queued}
    advice = verdict(Host(16, None), workers=workers, cpu=0.2, totals=threads)
    assert advice.bottleneck == "cpu" and ("BLAS and OpenCV" in advice.text) == is_named
    if is_named:
        assert "8 workers with about 16 busy threads each share 16 cores" in advice.text
        assert "OMP_NUM_THREADS=1" in advice.text and "cannot be predicted" in advice.text


def test_a_slow_step():
    advice = verdict(io=0.01, step=0.2)
    assert advice.bottleneck == "training" and not advice.settings
    assert advice.text.startswith("The loader keeps up: the trainer waits 0% of its time")


def test_a_wait_that_no_change_cures_is_not_called_keeping_up():
    advice = verdict(step=0.01, sampler=0.0008, receiving=0.0008, startup=0.08)
    assert (advice.bottleneck, advice.gain) == ("training", 1)
    assert "waits 19% of its time, but no single change" in advice.text
    assert "keeps up" not in advice.text and "expect" not in advice.text


costs = st.sampled_from([0, 1e-4, 0.002, 0.01, 0.05])


@settings(deadline=None, max_examples=100, derandomize=True, database=None)
@given(
    st.sampled_from([0, 1, 2, 8]),
    st.fixed_dictionaries(
        dict.fromkeys(["io", "cpu", "collate", "sending", "receiving", "sampler", "startup"], costs)
    ),
    st.sampled_from([0.001, 0.01, 0.1]),
)
def test_no_verdict_contradicts_its_numbers(workers, job, step):
    advice = verdict(workers=workers, step=step, **job)
    waits = int(re.search(r"waits (\d+)% of its time", advice.text)[1])
    assert waits <= 10 if "keeps up" in advice.text else waits >= 10
    assert advice.gain >= 1.1 if "expect about" in advice.text else advice.gain == 1
    assert ("which saves" in advice.text) == (advice.gain > 1)
    assert 1 - 1 / advice.gain <= (waits + 1) / 100


def test_bursts_ask_for_prefetch_and_not_for_workers():
    advice = verdict(workers=1, batches=96, io=0.01, step=only_at(range(15, 96, 16), 0.3, 96))
    assert advice.bottleneck == "training" and list(advice.settings) == ["prefetch_factor"]


def test_a_few_slow_samples_ask_for_prefetch_where_that_is_enough():
    advice = verdict(workers=4, batches=480, io=now_and_then(0.003, 0.15, 0.05, 480), step=0.005)
    assert advice.bottleneck == "straggler" and list(advice.settings) == ["prefetch_factor"]


@pytest.mark.parametrize("batches", [24, 100, 2000])
def test_slow_reads_that_more_workers_hide_ask_for_workers(batches):
    job = {"batches": batches, "io": now_and_then(0.07, 0.6, 1 / 7, batches), "step": 0.03}
    advice = verdict(**job)
    assert advice.bottleneck == "straggler" and "Raise num_workers" in advice.text
    assert seconds_of(**job) > 1.4 * seconds_of(workers=advice.settings["num_workers"], **job)


@pytest.mark.parametrize("batches", [40, 2000])  # The model replays only the latest tasks.
@pytest.mark.parametrize("workers", [0, 2])
def test_one_slow_sample_that_no_setting_hides_is_named(workers, batches):
    advice = verdict(workers=workers, batches=batches, io=only_at([17], 5, batches, 1e-4))
    assert advice.bottleneck == "straggler" and not advice.settings
    assert "the slowest, index 17, takes 5.00 s. Make the slowest samples" in advice.text


def test_samples_that_reach_the_timeout_are_stragglers():
    advice = verdict(
        step=0.02,
        lost=only_at([12, 62], 4),
        totals={"deaths": 2, "timeouts": 2},
        notes=[Note(4, 4, "50", timed_out=True), Note(9, 4, "250", timed_out=True)],
    )
    assert advice.bottleneck == "straggler" and advice.gain == pytest.approx(4.9, abs=0.1)
    assert re.search(r"7\.8\d s of that is for 2 timeouts and 2 restarts", advice.text)
    assert "sample_timeout was reached at index 50 and at index 250" in advice.text


def test_restarts_after_crashes_are_start_up():
    advice = verdict(step=0.02, lost=only_at([10, 40, 70], 1), totals={"deaths": 3})
    assert advice.bottleneck == "startup" and "workers that died (3 in all)" in advice.text


def test_a_restart_that_cost_little_is_not_blamed_or_counted_in_a_gain():
    job = {"io": 0.1, "lost": only_at([50], 1), "persistent": True}
    advice = verdict(totals={"deaths": 1}, **job)
    after = seconds_of(workers=advice.settings["num_workers"], **job)
    assert advice.bottleneck == "io"
    assert advice.gain == pytest.approx(seconds_of(**job) / after, rel=0.15)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_slow_start(persistent):
    advice = verdict(startup=0.6, persistent=persistent)
    assert advice.bottleneck == "startup"
    assert ("persistent_workers=True" in advice.text) is not persistent


@pytest.mark.parametrize(
    ("job", "cure"),
    [
        ({"sending": 0.03}, "Python objects"),
        ({"sending": 0.03, "workers": 1}, "Raise num_workers to 2"),
        ({"receiving": 0.03}, "Python objects"),
        ({"sending": 0.03, "streamed": True}, "ring_bytes"),
        ({"receiving": 1e-4, "step": 1e-5, "batches": 2000}, "Batches are tiny"),
        ({"pins": True, "totals": {"waited": 5}}, "Halve the batches' bytes"),
    ],
)
def test_slow_transport_is_named_with_its_cure(job, cure):
    advice = verdict(**job)
    assert advice.bottleneck == "transport" and cure in advice.text


def test_a_collate_that_waits_gains_from_more_workers():
    advice = verdict(collate=0.03, totals={"collate_io": 3})
    assert advice.bottleneck == "collate" and advice.settings["num_workers"] > HOST.cores


@pytest.mark.parametrize(
    "job",
    [
        {"workers": 0, "io": 0.04},
        {"startup": 1},
        {"workers": 1, "io": 0.01, "step": only_at(range(15, 100, 16), 0.3)},
    ],
)
def test_every_setting_is_named_as_the_framework_names_it(job):
    advice = verdict(prefix="dataloader_", **job)
    named = re.findall(r"\w*(?:num_workers|prefetch_factor|persistent_workers)", advice.text)
    assert named and named == [f"dataloader_{name}" for name in advice.settings]


@pytest.mark.parametrize("job", [{"batches": 1, "io": 1}, {"batches": 10}])
def test_too_little_to_tell(job):
    advice = verdict(**job)
    assert advice.bottleneck is None and "too briefly" in advice.text


def test_the_gain_of_a_seed_is_predicted_only_for_a_loader_that_can_take_one():
    """The benchmark's slow stretch."""
    job = {"workers": 16, "batches": 200, "samples_in_a_task": 16, "persistent": True}
    job |= {"io": only_at(range(31, 200, 32), 1.6, 200, 0.08)}
    reading = recorded(**job)
    reading.record.notes[:] = [Note(1.0, 0.1, "496")]
    gain = re.search(r"pass seed=.*expect about ([\d.]+)x", advise(reading, HOST).text)
    assert 4.5 < float(gain[1]) < 6
    for unfit in ({"is_stream": True}, {"could_take_a_seed": False}):
        assert "seed=" not in verdict(**job, **unfit).text
    assert "seed=" not in verdict(io=0.04).text


def test_the_cache_is_mentioned_when_samples_take_the_cpu_in_several_epochs():
    assert "SharedCache" in verdict(cpu=0.04, totals={"epochs": 1}).text
    assert "SharedCache" not in verdict(cpu=0.04).text
    assert "SharedCache" not in verdict(io=0.04, totals={"epochs": 1}).text
