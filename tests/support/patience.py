"""Shows that something happens at once, with no clock: each fallback outlasts the test."""

import torch.utils.data

from shmloader._pool import pool
from shmloader._start import process

FOR_EVER = 1000


def without_fallbacks(setattr=setattr):
    """torch then never polls its workers, and no worker is ended for being slow to leave."""
    setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", FOR_EVER)
    setattr(process, "GRACE_SECONDS", FOR_EVER)
    setattr(pool, "GRACE_SECONDS", FOR_EVER)
