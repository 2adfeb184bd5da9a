"""Taking no more threads than there are free cores.

The threads of one operation wait for the slowest. If that one has to share its core, all of them
together are several times slower than one alone, whether they spin or sleep meanwhile.
"""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch
from threadpoolctl import threadpool_limits

TRIES, TRY_SECONDS, TRUSTED_SECONDS = 6, 0.05, 60
NEARLY_ALL = 0.85
VALUES_A_THREAD = 1 << 18
log = logging.getLogger("fedkin")


@contextmanager
def on_free_cores() -> Iterator[None]:
    """Lowers the number of threads on a busy machine, unless OMP_NUM_THREADS has fixed it."""
    usual = free = torch.get_num_threads()
    if usual > 1 and "OMP_NUM_THREADS" not in os.environ:
        free = _free_cores(usual, time.monotonic() // TRUSTED_SECONDS)
    if free == usual:
        yield
        return
    try:
        with threadpool_limits(free):  # those of NumPy, SciPy and scikit-learn
            torch.set_num_threads(free)
            yield
    finally:
        torch.set_num_threads(usual)


@lru_cache(maxsize=4)
def _free_cores(usual: int, period: float) -> int:
    """Asks the scheduler and not the load, which in a container is that of other cores too."""
    threads = usual
    while threads > 1 and (share := _best_share(threads)) < NEARLY_ALL:
        threads = max(1, math.floor(threads * share))
    torch.set_num_threads(usual)
    if threads < usual:
        log.info("The machine is busy, so fedkin takes %d of its %d threads.", threads, usual)
    return threads


def _best_share(threads: int) -> float:
    """Tries several times, since a moment's work by another process is no reason to change."""
    best = 0.0
    for _ in range(TRIES):
        if (best := max(best, _share_given(threads))) >= NEARLY_ALL:
            break
    return best


def _share_given(threads: int) -> float:
    """Keeps that many threads at work for a moment, and returns the share of it that they ran."""
    torch.set_num_threads(threads)
    values = torch.zeros(threads * VALUES_A_THREAD)
    started, used = time.perf_counter(), time.process_time()
    while (passed := time.perf_counter() - started) < TRY_SECONDS:
        values.cos_()
    return (time.process_time() - used) / (threads * passed)
