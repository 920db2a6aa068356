"""Python's ProcessPoolExecutor as a contender. `src/scripted.rs` describes the requests and the answers."""

import math
import operator
import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from time import perf_counter_ns as now

SAMPLE = 200_000_000


def figures(times):
    times = sorted(times)
    return [times[math.ceil(quantile * len(times)) - 1] for quantile in (0.5, 0.99)]


def timed(operation):
    began = now()
    operation()
    return now() - began


def repeated(operation):
    operation()
    times, began = [], now()
    while now() - began < SAMPLE:
        times.append(timed(operation))
    return times


def work(nanos):
    began = now()
    while now() - began < nanos:
        pass


def add(pool):
    assert pool.submit(operator.add, 1, 2).result() == 3


def first_result():
    began = now()
    with ProcessPoolExecutor(1) as pool:
        add(pool)
        return now() - began


def kill():
    with ProcessPoolExecutor(1) as pool:
        pid = pool.submit(os.getpid).result()
        pending = pool.submit(work, 10**12)
        time.sleep(0.002)
        began = now()
        os.kill(pid, signal.SIGKILL)
        assert isinstance(pending.exception(), BrokenProcessPool)
        return now() - began


def sample(request, *arguments):
    if request == "call":
        with ProcessPoolExecutor(1) as pool:
            times = repeated(lambda: add(pool))
        return *figures(times), 1e9 * len(times) / sum(times)
    if request == "map":
        jobs = [1000 * int(arguments[0])] * 500
        with ProcessPoolExecutor(2) as pool:
            times = repeated(lambda: list(pool.map(work, jobs)))
        return math.nan, math.nan, 1e9 * len(jobs) * len(times) / sum(times)
    operation = {"start": first_result, "kill": kill}[request]
    return *figures(operation() for _ in range(20)), math.nan


if __name__ == "__main__":
    print(flush=True)
    for line in sys.stdin:
        print(*sample(*line.split()), flush=True)
