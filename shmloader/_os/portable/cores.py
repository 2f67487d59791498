"""Every process may use every core."""

import os


def affinity(pid: int) -> set[int]:
    return set(range(os.cpu_count() or 1))


def binding_variable() -> str:
    return ""


def reports_waits() -> bool:
    return False


def thread_times(pid: int) -> dict[int, tuple[float, float]]:
    return {}


def usable(ranks: int) -> float:
    return len(affinity(0)) / ranks
