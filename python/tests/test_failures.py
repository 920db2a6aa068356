"""Exceptions, crashes and hangs each cost one call."""

import concurrent.futures as cf
import os
import pickle
import random
import re
import signal
import sys
import threading
import time

import numpy as np
import pytest
from support import hang, has_ended, identity, segfault, until

import ringleader


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def throw(exception):
    raise exception


@pytest.mark.parametrize("exception", [KeyError("k"), SystemExit(3), KeyboardInterrupt()])
def test_an_exception_keeps_its_type_and_has_the_remote_traceback(executor, exception):
    error = executor.submit(throw, exception).exception()
    assert type(error) is type(exception) and error.args == exception.args
    assert "in throw\n    raise exception" in str(error.__cause__)


def test_the_traceback_of_a_lambda_names_its_file(executor):
    cause = executor.submit(lambda: 1 / 0).exception().__cause__
    assert __file__ in str(cause) and "1 / 0" in str(cause)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        ((identity, threading.Lock()), TypeError, "cannot pickle"),
        ((threading.Lock().locked,), TypeError, "cannot pickle"),
        ((identity, Unreadable()), ValueError, "not a number"),
        ((threading.Lock,), TypeError, "cannot pickle"),
        ((Unreadable,), ValueError, "not a number"),
        ((lambda: throw(OSError(threading.Lock())),), pickle.PicklingError, "raised OSError"),
        ((lambda: throw(Picky(1, 2)),), TypeError, "second"),
        ((3,), TypeError, "not callable"),
    ],
)
def test_what_cannot_travel_fails_its_own_call(single, call, error, text):
    before, future, after = single.submit(os.getpid), single.submit(*call), single.submit(os.getpid)
    with pytest.raises(error, match=text):
        future.result()
    assert before.result() == after.result()


def test_an_item_that_cannot_be_pickled_fails_in_its_place(executor):
    results = executor.map(identity, [1, threading.Lock(), 3])
    assert next(results) == 1
    with pytest.raises(TypeError, match="cannot pickle"):
        next(results)


def test_a_segfault_fails_one_future_and_names_its_place(single):
    before, crash, after = single.submit(abs, -1), single.submit(segfault), single.submit(abs, -2)
    error = crash.exception()
    assert isinstance(error, ringleader.WorkerDied) and not isinstance(error, cf.BrokenExecutor)
    assert (error.signal, error.exitcode, error.function) == (signal.SIGSEGV, -11, "segfault")
    assert re.match(
        r'(?s)`segfault` on worker 2: .*SIGSEGV.*support.py", line \d+ in segf', str(error)
    )
    assert (before.result(), after.result()) == (1, 2)
    assert pickle.loads(pickle.dumps(error)).signal == signal.SIGSEGV


def test_an_exit_and_a_kill(single):
    error = single.submit(os._exit, 3).exception()
    assert (type(error), error.exitcode, error.signal) == (ringleader.WorkerDied, 3, None)
    # This is what the kernel does when memory runs out.
    error = single.submit(lambda: os.kill(os.getpid(), signal.SIGKILL)).exception()
    assert error.signal == signal.SIGKILL


def test_nothing_but_crashes_does_not_break_the_pool(single):
    crashes = [single.submit(os._exit, n) for n in range(20)]
    assert [it.exception().exitcode for it in crashes] == list(range(20))
    assert single.submit(abs, -1).result() == 1


def test_a_timeout_stops_code_that_holds_the_gil(single):
    stuck = single.options(timeout=0.1).submit(re.match, "(a+)+b", "a" * 100)
    after = single.submit(abs, -1)
    with pytest.raises(ringleader.TimedOut, match=r"`match` on worker 2: timed out") as caught:
        stuck.result()
    assert isinstance(caught.value, TimeoutError) and after.result() == 1


def test_a_timeout_does_not_count_the_time_in_the_queue(single):
    single.submit(time.sleep, 1.2)
    assert single.options(timeout=1).submit(abs, -1).result() == 1


def test_a_retry_gets_the_arguments_as_they_were(single, tmp_path):
    def spoil_and_crash_twice(array):
        array += 1
        (tmp_path / str(os.getpid())).touch()
        if len(os.listdir(tmp_path)) < 3:
            os._exit(1)
        return array.max()

    assert single.options(retries=2).submit(spoil_and_crash_twice, np.zeros(100_000)).result() == 1
    with pytest.raises(ringleader.WorkerDied):
        list(single.options(retries=1).map(os._exit, [1]))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"initializer": throw, "initargs": [OSError("no disk")]}, "OSError: no disk"),
        ({"initializer": segfault}, "SIGSEGV"),
        ({"preload": ["absent"]}, "No module named 'absent'"),
    ],
)
def test_workers_that_cannot_start(options, text):
    with pytest.raises(cf.BrokenExecutor, match=text):
        ringleader.Executor(2, **options)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_fork_server_is_replaced(single, number):
    worker, server = single.submit(lambda: (os.getpid(), os.getppid())).result()
    os.kill(server, number)
    assert single.submit(os.getpid).result() == worker
    assert isinstance(single.submit(os._exit, 1).exception(), ringleader.WorkerDied)
    assert single.submit(os.getppid).result() != server and has_ended(server)
    assert single.submit(os._exit, 2).exception().exitcode == 2


def test_a_standby_has_run_the_initializer(tmp_path):
    with ringleader.Executor(
        1, initializer=lambda: (tmp_path / str(os.getpid())).touch(), standby=1
    ) as executor:
        until(lambda: len(os.listdir(tmp_path)) == 2)
        executor.submit(segfault).exception()
        assert (tmp_path / str(executor.submit(os.getpid).result())).exists()


def test_a_task_that_forks_has_no_twin(single):
    def fork():
        pid = os.fork()
        return pid and os.waitpid(pid, 0)[1]

    assert [single.submit(fork).result() for _ in range(3)] == [0] * 3


def test_a_storm_of_kills_loses_and_repeats_nothing():
    count, rng = 1500, random.Random(1)
    runs, pids = ringleader.empty(count, "int32"), ringleader.empty(count, "int32")

    def work(runs, pids, n, array):
        runs[n] += 1
        pids[n] = os.getpid()
        time.sleep(0.0005)
        if n % 97 == 0:
            os._exit(1)
        if n % 499 == 1:
            hang()
        return array + n

    def kill_some():
        # Paced by the calls, so that a slow machine has as many kills as a quick one.
        started = 0
        while not is_over.wait(0.002):
            if runs.sum() < started + 15:
                continue
            started = runs.sum()
            pid = next((it for it in reversed(pids.tolist()) if it), 0)
            # Only a child of this executor's server, which keeps the number while it is open.
            try:
                pidfd = os.pidfd_open(pid)
            except OSError:
                continue
            try:
                with open(f"/proc/{pid}/stat") as stat:
                    if int(stat.read().rsplit(") ", 1)[1].split()[1]) == server:
                        signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            except OSError:
                pass
            os.close(pidfd)

    is_over, descriptors = threading.Event(), len(os.listdir("/proc/self/fd"))
    with ringleader.Executor(3, preload=["numpy", __name__]) as executor:
        server = executor.submit(os.getppid).result()
        killer = threading.Thread(target=kill_some)
        killer.start()
        limited, sizes = executor.options(timeout=2), [rng.choice([1, 20_000]) for _ in runs]
        futures = [limited.submit(work, runs, pids, n, np.zeros(it)) for n, it in enumerate(sizes)]
        cf.wait(futures)
        is_over.set()
        killer.join()
        assert list(executor.map(abs, [-1] * 10)) == [1] * 10
    killed = 0
    for n, future in enumerate(futures):
        if future.exception() is None:
            assert runs[n] == 1 and np.array_equal(future.result(), np.full(sizes[n], n))
        else:
            assert isinstance(future.exception(), ringleader.WorkerDied | ringleader.TimedOut)
            killed += getattr(future.exception(), "signal", None) == signal.SIGKILL
    assert runs.max() == 1 and 0 < killed < count / 2
    assert all(map(has_ended, set(pids[pids.nonzero()])))
    del futures, future, executor, limited
    until(lambda: len(os.listdir("/proc/self/fd")) < descriptors + 10)


def test_recursion_that_overflows_is_an_exception(executor):
    nested = []
    for _ in range(sys.getrecursionlimit() * 100):
        nested = [nested]
    assert isinstance(executor.submit(len, nested).exception(), pickle.PicklingError)
