"""Prints the Python package's figures beside those of other pools, from alternating samples.

usage: python_pools.py [PART OF A ROW'S NAME...]

It needs `ringleader` and NumPy. loky takes part if it is installed. So does Ray, but only in a
network namespace that has nothing but loopback, because its servers let anyone run code.
"""

import contextlib
import importlib.util
import math
import os
import socket
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from time import perf_counter_ns as now

import numpy as np

import ringleader

ROUNDS = 7
SAMPLE = 200_000_000
WORKERS = 2
MIB = 1 << 20
STANDARD, THREADS = "`ProcessPoolExecutor`", "`ThreadPoolExecutor`"


def add(a, b):
    return a + b


def touch(array):
    """Reads each page."""
    return int(array[::4096].sum())


def stored(size):
    """An array that the worker has already, so that only its way back is timed."""
    kept = vars(sys).setdefault("benchmark_arrays", {})
    if size not in kept:
        kept[size] = np.ones(size, "uint8")
    return kept[size]


class Pool:
    def __init__(self, executor):
        self.executor = executor
        self.map = executor.map

    def call(self, function, *arguments):
        return self.executor.submit(function, *arguments).result()


class Ray:
    def __init__(self, stack):
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        ray.init(num_cpus=WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1")
        stack.callback(ray.shutdown)
        self.get, self.remote = ray.get, {it: ray.remote(it) for it in (add, touch, stored)}

    def call(self, function, *arguments):
        return self.get(self.remote[function].remote(*arguments))

    def map(self, function, *iterables):
        return self.get(list(map(self.remote[function].remote, *iterables)))


def start_pools(stack):
    # First, because it forks.
    standard = stack.enter_context(ProcessPoolExecutor(WORKERS))
    standard.submit(add, 1, 2).result()
    pools = {
        "ringleader": Pool(stack.enter_context(ringleader.Executor(WORKERS))),
        STANDARD: Pool(standard),
        THREADS: Pool(stack.enter_context(ThreadPoolExecutor(WORKERS))),
    }
    if importlib.util.find_spec("loky"):
        import loky

        pools["loky"] = Pool(stack.enter_context(loky.ProcessPoolExecutor(WORKERS)))
    if importlib.util.find_spec("ray") and [it for _, it in socket.if_nameindex()] == ["lo"]:
        pools["Ray"] = Ray(stack)
    return pools


def sample(operation, items):
    """p50 and p99 in nanoseconds, and the items a second."""
    operation()
    times, began = [], now()
    while now() - began < SAMPLE or len(times) < 2:
        start = now()
        operation()
        times.append(now() - start)
    times.sort()
    p50, p99 = (times[math.ceil(it * len(times)) - 1] if items == 1 else None for it in (0.5, 0.99))
    return {"p50": p50, "p99": p99, "rate": 1e9 * items * len(times) / sum(times)}


def show(value, units):
    if value is None:
        return ""
    step = min(max(int(math.log10(value) / 3), 0), 2)
    value /= 1000**step
    return f"{value:.{max(0, 2 - int(math.log10(value)))}f} {units[step]}"


def print_row(name, contenders, figure, goals):
    """`contenders` has an operation and its number of items for each name, ringleader's first."""
    rounds = [{it: sample(*work) for it, work in contenders.items()} for _ in range(ROUNDS)]
    ours = next(iter(contenders))
    for contender in contenders:
        p50, p99, rate = (
            rounds[0][contender][it] and statistics.median(one[contender][it] for one in rounds)
            for it in ("p50", "p99", "rate")
        )
        ratio = statistics.median(one[ours][figure] / one[contender][figure] for one in rounds)
        verdict = "" if contender == ours else f"{figure} \N{MULTIPLICATION SIGN} {ratio:.3g}"
        if goal := goals.get(contender):
            sign, is_met = ("≥", ratio >= goal) if figure == "rate" else ("≤", ratio <= goal)
            verdict += f" ({sign} {goal:.3g}: {'met' if is_met else 'missed'})"
        times = [show(it, ["ns", "µs", "ms"]) for it in (p50, p99)]
        cells = [name if contender == ours else "", contender, *times]
        print("|", " | ".join([*cells, show(rate, ["/s", "k/s", "M/s"]), verdict]), "|", flush=True)


def rows(pools):
    def calls(function, *arguments, then=lambda result: result, names=pools):
        return {
            it: (lambda pool=pools[it]: then(pool.call(function, *arguments)), 1) for it in names
        }

    def mapping(pool, count):
        return lambda: list(pool.map(add, range(count), range(count))), count

    def with_shared(size):
        array = ringleader.share(np.ones(size, "uint8"))
        return lambda: pools["ringleader"].call(len, array), 1

    processes = [it for it in pools if it != THREADS]
    yield "one call", calls(add, 1, 2), "p50", {STANDARD: 1 / 20, THREADS: 1}
    counts = {"ringleader": 50_000, THREADS: 10_000}
    maps = {name: mapping(pool, counts.get(name, 1000)) for name, pool in pools.items()}
    yield "map of trivial calls", maps, "rate", {STANDARD: 40}
    argument = calls(touch, np.ones(64 * MIB, "uint8"), names=processes)
    yield "64 MiB array as argument", argument, "p50", {STANDARD: 1 / 12}
    result = calls(stored, 64 * MIB, then=touch, names=processes)
    yield "64 MiB array as result", result, "p50", {STANDARD: 1 / 12}
    shared = {"ringleader": with_shared(1024 * MIB), "one of 1 KiB": with_shared(1024)}
    yield "shared array of 1 GiB", shared, "p50", {"one of 1 KiB": 1.25}


def main(filters):
    with contextlib.ExitStack() as stack:
        pools = start_pools(stack)
        print("\n| Work in Python | Contender | p50 | p99 | Rate | Ringleader over it (goal) |")
        print("|---|---|--:|--:|--:|---|")
        for name, *row in rows(pools):
            if not filters or any(part in name for part in filters):
                print_row(name, *row)


if __name__ == "__main__":
    main(sys.argv[1:])
