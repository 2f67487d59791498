"""The worker count for a later epoch of num_workers="auto"."""

import math

from shmloader._stats.host import workers_that_fit
from shmloader._stats.model import Model, cheapest

# A count is chosen as if loading took this much longer, so that a slow spell starves nobody.
_MARGIN = 1.25
# A change costs persistent workers a new start, so it has to be worth this much.
_WORTH_A_CHANGE = 1.05


def next_count(model: Model) -> int:
    now = model.now
    slower = {name: getattr(now, name) * _MARGIN for name in ("cpu", "io", "collate")}
    gains = model.gains_by_workers(**slower)
    if not model.host.reports_waits:
        # A wait for a core looks like I/O here, so each added worker would ask for another.
        gains = {count: it for count, it in gains.items() if count <= math.ceil(model.host.cores)}
    if model.host.free_bytes is None:
        most = max(workers_that_fit(model.host), now.workers)
        gains = {count: it for count, it in gains.items() if count <= most}
    count, gain = cheapest(gains, within=1.03)
    is_worth_it = count < now.workers or gain >= gains.get(now.workers, 0) * _WORTH_A_CHANGE
    return count if is_worth_it else now.workers
