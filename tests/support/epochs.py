"""A training loop whose step only sleeps."""

import time

from shmloader import stats


def run_epochs(loader, epochs=1, step_seconds=0.0):
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step_seconds)
    return stats(loader)
