"""The interface of `concurrent.futures`."""

import asyncio
import concurrent.futures as cf
import gc
import itertools
import multiprocessing
import operator
import os
import signal
import threading
import time
import weakref

import pytest
from support import hang, has_ended, identity, until

import ringleader


def test_it_is_a_standard_executor(executor):
    future = executor.submit(lambda fn, *, self: (fn, self), 1, self=2)
    assert isinstance(executor, cf.Executor) and isinstance(future, cf.Future)
    assert future.result() == future.result() == (1, 2)
    assert future.done() and not future.running() and not future.cancel()
    assert future.exception() is None and "finished" in repr(future)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"max_workers": 0}, ValueError),
        ({"max_workers": -1}, ValueError),
        ({"max_workers": 1.5}, TypeError),
        ({"initializer": 3}, TypeError),
        ({"max_tasks_per_child": 0}, ValueError),
        ({"max_tasks_per_child": "1"}, TypeError),
        ({"preload": "numpy"}, TypeError),
        ({"standby": -1}, ValueError),
        ({"hosts": "node1"}, TypeError),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        ringleader.Executor(**arguments)


def test_the_standard_arguments_are_taken_in_their_order():
    context = multiprocessing.get_context("spawn")
    with ringleader.Executor(1, context, os.chdir, ["/"], max_tasks_per_child=2) as executor:
        assert executor.submit(os.getcwd).result() == "/"
        pids = [executor.submit(os.getpid).result() for _ in range(5)]
    assert [len(list(same)) for _, same in itertools.groupby(pids)] == [1, 2, 2]


def test_a_future_ends_although_nobody_waits(executor):
    future = executor.submit(abs, -1)
    until(future.done)
    called = threading.Event()
    executor.submit(time.sleep, 0.05).add_done_callback(lambda _: called.set())
    called.wait()


def test_a_result_can_be_waited_for_again_after_a_timeout(single, gate):
    future = single.submit(gate.enter)
    for timeout in (0, -1, 0.001, 0.05):
        with pytest.raises(TimeoutError) as caught:
            future.result(timeout)
        assert not isinstance(caught.value, ringleader.TimedOut)
    gate.open()
    assert future.result() != os.getpid()


def test_wait_and_as_completed(executor, gate):
    slow, quick = executor.submit(gate.enter), executor.submit(abs, -1)
    with cf.ThreadPoolExecutor(1) as threads:
        other = threads.submit(gate.enter)
        assert cf.wait([slow, quick, other], return_when=cf.FIRST_COMPLETED).done == {quick}
        failing = executor.submit(operator.truediv, 1, 0)
        assert cf.wait([slow, failing], return_when=cf.FIRST_EXCEPTION).done == {failing}
        assert cf.wait([slow], timeout=0.02).not_done == {slow}
        gate.open()
        assert set(cf.as_completed([slow, quick, other])) == {slow, quick, other}
    futures = [executor.submit(identity, n) for n in range(5000)]
    assert sorted(it.result() for it in cf.as_completed(futures)) == list(range(5000))


def test_many_threads_submit_and_wait_for_the_same_futures(executor):
    shared = [executor.submit(identity, [n]) for n in range(500)]

    def work(_):
        own = [executor.submit(identity, n).result() for n in range(200)]
        return own, [id(it.result()) for it in shared]

    with cf.ThreadPoolExecutor(8) as threads:
        results = list(threads.map(work, range(8)))
    assert results == [(list(range(200)), [id(it.result()) for it in shared])] * 8


def test_callbacks_run_once_and_may_fail_or_submit(single, gate):
    seen, future = [], single.submit(gate.enter)
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda _: seen.append(single.submit(abs, -2)))
    gate.open()
    future.result()
    single.submit(abs, 0).result()
    until(lambda: seen)
    single.shutdown()
    assert [it.result() for it in seen] == [2]


def test_asyncio(single, gate):
    async def main():
        loop = asyncio.get_running_loop()
        calls = (loop.run_in_executor(single, operator.mul, n, n) for n in range(100))
        assert await asyncio.gather(*calls) == [n * n for n in range(100)]
        running, queued = single.submit(gate.enter), single.submit(gate.enter, "queued")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(queued), 0.05)
        assert queued.cancelled()
        gate.open()
        await asyncio.wrap_future(running)

    asyncio.run(main())


def test_only_a_call_that_has_not_started_is_cancelled(single, gate):
    running = single.submit(gate.enter)
    queued = [single.submit(gate.enter, n) for n in range(5)]
    until(gate.has_entered)
    assert running.running() and not running.cancel() and not queued[0].running()
    seen = []
    queued[0].add_done_callback(seen.append)
    assert all(it.cancel() and it.cancelled() and it.cancel() for it in queued)
    until(lambda: seen == queued[:1])
    assert cf.wait(queued).done == set(queued)
    with pytest.raises(cf.CancelledError):
        queued[1].result()
    gate.open()
    assert running.result() == single.submit(os.getpid).result()
    assert not any(map(gate.has_entered, range(5)))


def test_cancel_tells_the_truth_when_it_races_with_the_start(executor):
    flags = ringleader.empty(3000, "uint8")
    futures, answers = [], []
    for n in range(3000):
        futures.append(executor.submit(operator.setitem, flags, n, 1))
        answers.append(futures[-1].cancel())
    cf.wait(futures)
    assert answers == [it.cancelled() for it in futures] == [not it for it in flags]


@pytest.mark.parametrize("chunksize", [1, 7])
@pytest.mark.parametrize("buffersize", [None, 3])
def test_map(executor, chunksize, buffersize):
    options = {"chunksize": chunksize, "buffersize": buffersize}
    assert list(executor.map(pow, range(100), [2] * 90, **options)) == [n * n for n in range(90)]
    assert list(executor.map(abs, [], **options)) == []
    results = executor.map(operator.truediv, [1] * 9, [1] * 7 + [0, 1], **options)
    assert list(itertools.islice(results, 7)) == [1] * 7
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_is_eager_and_has_no_limit(single, gate):
    results = single.map(gate.enter, ["first"])
    until(lambda: gate.has_entered("first"))
    more = single.map(identity, range(30_000))
    gate.open()
    assert len(list(results)) == 1 and list(more) == list(range(30_000))


def test_buffersize_bounds_what_is_read(executor):
    source = itertools.count()
    results = executor.map(abs, source, buffersize=4)
    assert [next(results), next(results), next(source)] == [0, 1, 6]


def test_a_map_that_times_out_cancels_what_has_not_started(single, gate):
    results = single.map(gate.enter, range(5), timeout=0.05)
    until(lambda: gate.has_entered(0))
    with pytest.raises(TimeoutError):
        next(results)
    gate.open()
    single.shutdown()
    assert not any(map(gate.has_entered, range(1, 5)))


def test_shutdown_waits_also_for_futures_that_were_dropped(single, tmp_path):
    pid = single.submit(os.getpid).result()
    server = single.submit(os.getppid).result()
    single.submit(time.sleep, 0.1)
    single.submit((tmp_path / "done").touch)
    kept = single.submit(abs, -1)
    single.shutdown()
    assert (tmp_path / "done").exists() and kept.done() and kept.result() == 1
    assert has_ended(pid) and has_ended(server)
    for refused in (lambda: single.submit(abs, 1), lambda: single.map(abs, [1])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            refused()


def test_shutdown_can_cancel_without_waiting(single, gate):
    running = single.submit(gate.enter)
    until(gate.has_entered)
    queued = [single.submit(abs, n) for n in range(100)]
    single.shutdown(wait=False, cancel_futures=True)
    assert all(it.cancelled() for it in queued) and not running.done()
    gate.open()
    until(lambda: has_ended(running.result()))


@pytest.mark.parametrize(
    ("method", "number"), [("terminate_workers", signal.SIGTERM), ("kill_workers", signal.SIGKILL)]
)
def test_workers_can_be_ended_at_once(single, method, number):
    running, queued = single.options(retries=3).submit(hang), single.submit(hang)
    until(running.running)
    getattr(single, method)()
    assert running.exception().signal == number and queued.cancelled()
    with pytest.raises(RuntimeError, match="after shutdown"):
        single.submit(abs, 1)


def test_an_executor_that_is_dropped_finishes_its_calls_and_ends():
    future = (
        ringleader.Executor(1).options(timeout=30).submit(lambda: time.sleep(0.1) or os.getpid())
    )
    until(lambda: has_ended(future.result()))


def test_a_future_is_freed_without_the_garbage_collector(executor):
    gc.disable()
    try:
        for seconds in (0, 0.05):
            future = executor.submit(lambda it: time.sleep(it) or set(), seconds)
            result = weakref.ref(future.result())
            del future
            until(lambda: result() is None)  # noqa: B023
    finally:
        gc.enable()
