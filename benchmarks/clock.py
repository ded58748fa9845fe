"""How every library's calls are timed. It imports none of them, so that a peer's own process starts quickly."""

import statistics
import time


def timed(call, wait=lambda: None, seconds=0.2):
    """The median milliseconds from a call to its completion, and the spread between the quartiles as a share of it.

    The first third of the calls only warm up: a GPU takes a while to raise its clocks.
    """
    call(), wait()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 4 or time.perf_counter() < end:
        started = time.perf_counter()
        call(), wait()
        times.append(1e3 * (time.perf_counter() - started))
    low, median, high = statistics.quantiles(times[len(times) // 3 :])
    return median, (high - low) / median
