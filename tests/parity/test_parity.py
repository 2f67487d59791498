"""The ring is never worse than stock, in counts and bytes. `pytest -rP` prints the figures.

PARITY_TRANSPORT=stock compares stock with itself, which shows how steady the figures are.
"""

import os

import programs
import pytest
from measure import can_measure, observe
from support.data import MiB

TRANSPORT = os.environ.get("PARITY_TRANSPORT", "ring")
PEAK_RATIO, SETTLED_RATIO = 1.1, 1.15

# A spawned worker imports torch anew, so only the programs for which the start method can matter
# run under more than fork.
FORK, PICKLED = ["fork"], ["spawn", "forkserver"]
START_METHODS = {
    programs.shuffled_images: FORK + PICKLED,
    programs.trainer_writes: FORK + PICKLED,
    programs.large_tensor_dataset: FORK + PICKLED,
    programs.arrays_from_getstate: PICKLED,
    programs.iterable_dataset: [*FORK, "forkserver"],
    programs.slow_loading: FORK,
    programs.padding_collate: FORK,
    programs.list_of_batches: FORK,
    programs.gradient_accumulation: FORK,
    programs.early_break: FORK,
    programs.numpy_batches_reused: FORK,
    programs.rare_huge_samples: FORK,
    programs.training_and_validation: FORK,
    programs.default_loaders_in_turn: FORK,
    programs.epochs_with_no_preload: PICKLED,
    programs.batches_of_the_users_class: FORK,
    programs.pinned_batches: FORK,
    programs.kept_labels: FORK,
    programs.five_ctrl_cs: FORK,
    programs.repeated_words: FORK,
    programs.huge_tasks: FORK,
    programs.many_small_results: FORK,
}

pytestmark = [
    pytest.mark.skipif(not can_measure(), reason="measuring needs root, for /proc/PID/map_files"),
    pytest.mark.timeout(600),
]


def describe(figures):
    memory = {"peak": figures.peak, **figures.memory}
    return "; ".join(
        [
            "MiB: " + ", ".join(f"{name} {size / MiB:.0f}" for name, size in memory.items()),
            "processes: " + ", ".join(f"{name} {n}" for name, n in figures.processes.items()),
            f"loaded by the first steps: {figures.loaded[:4]}",
        ]
    )


def find_faults(program, start_method, stock, ring):
    """{what: how} for each way in which the ring is worse."""
    spare_bytes = spare_processes = 0
    if program is programs.five_ctrl_cs:
        # The ring's workers outlive a Ctrl-C, and one interrupted iterator may stay behind.
        spare_bytes = stock.peak - stock.memory["idle"]
        spare_processes = programs.INTERRUPTED_WORKERS

    faults = {}
    if ring.values != stock.values:
        pairs = enumerate(zip(ring.values, stock.values, strict=False))
        wrong = (f"number {at} is {got}, not {due}" for at, (got, due) in pairs if got != due)
        faults["values"] = next(wrong, f"{len(ring.values)} arrived, not {len(stock.values)}")
    if ring.peak > PEAK_RATIO * (stock.peak + spare_bytes):
        faults["peak"] = f"{ring.peak / stock.peak:.2f} times stock's"
    for moment, size in stock.memory.items():
        if ring.memory[moment] > SETTLED_RATIO * (size + spare_bytes):
            faults[f"memory {moment}"] = f"{ring.memory[moment] / size:.2f} times stock's"
    if any(got < due for got, due in zip(ring.loaded, stock.loaded, strict=False)):
        faults["batches loaded by each step"] = f"{ring.loaded}, and on stock {stock.loaded}"
    for moment, count in stock.processes.items():
        # The template runs beside spawned workers, and shares their memory.
        template = start_method == "spawn" and moment != "idle"
        allowed = 0 if moment == "after exit" else count + spare_processes + template
        if ring.processes[moment] > allowed:
            faults[f"processes {moment}"] = f"{ring.processes[moment]}, and on stock {count}"
    return faults


def compare(program, start_method):
    stock = observe(programs.main, program, "stock", start_method)
    print(f"stock  {describe(stock)}")
    ring = observe(programs.main, program, TRANSPORT, start_method, expected_loaded=stock.loaded)
    print(f"{TRANSPORT:5}  {describe(ring)}")
    assert stock.values and stock.memory["idle"]
    return find_faults(program, start_method, stock, ring)


@pytest.mark.parametrize(
    ("program", "start_method"),
    [(program, method) for program, methods in START_METHODS.items() for method in methods],
)
def test_never_worse_than_stock(program, start_method):
    for _ in range(3):  # A peak depends on which workers happen to overlap, so a miss must repeat.
        faults = compare(program, start_method)
        if list(faults) != ["peak"]:
            break
    if faults:
        pytest.fail("\n".join(f"{what}: {how}" for what, how in faults.items()), pytrace=False)
