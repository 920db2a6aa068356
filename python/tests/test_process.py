"""Output, signals, forks and exits."""

import logging
import os
import signal
import sys
import threading

import pytest
from support import has_ended, run, start, until

import ringleader


def test_prints_come_before_the_result(executor, capsys):
    for n in range(50):
        executor.submit(lambda n: print("é", n) or print(n, file=sys.stderr), n).result()
        assert capsys.readouterr() == (f"é {n}\n", f"{n}\n")
    executor.submit(lambda: [print("x" * 999) for _ in range(3000)]).result()
    assert capsys.readouterr().out == ("x" * 999 + "\n") * 3000


def test_the_last_output_is_not_lost():
    output = run("""
        executor = ringleader.Executor(1)
        executor.submit(lambda: print("before a crash") or os._exit(1)).exception()
        executor.submit(os.system, "echo from a child")
        executor.submit(print, "unfinished", end="")
    """)
    assert output == "before a crash\nfrom a child\nunfinished\n"


def test_log_records_reach_the_parents_handlers(caplog):
    def work():
        log = logging.getLogger("app.db")
        log.debug("hidden")
        log.info("%d%% of %s", 5, "rows", extra={"rows": [1], "lock": threading.Lock()})
        try:
            {}["key"]
        except KeyError:
            log.exception("failed")
        return os.getpid()

    caplog.set_level(logging.INFO, "app")
    with ringleader.Executor(1) as executor:
        pid = executor.submit(work).result()
        first, second = caplog.records
    assert (first.name, first.getMessage(), first.process) == ("app.db", "5% of rows", pid)
    assert first.rows == [1] and second.funcName == "work" and "KeyError: 'key'" in caplog.text


@pytest.mark.parametrize(
    "wait",
    [
        "executor.submit(announce).result()",
        "list(executor.map(announce, range(9)))",
        "with executor: executor.submit(announce)",
        "with executor: executor.submit(announce).result()",
        "executor.submit(announce)",
        "ringleader.Executor(1, initializer=lambda: os.kill(parent, 2) or support.hang())",
        "executor.create(type('Slow', (), {'__init__': announce}))",
    ],
)
def test_ctrl_c_ends_a_wait_and_the_workers(wait):
    process = start(f"""
        parent, executor = os.getpid(), ringleader.Executor(1)
        def announce(*_):
            print(os.getpid())
            time.sleep(0.1)
            os.kill(parent, 2)
            support.hang()
        {wait}
    """)
    stdout, stderr = process.communicate()
    assert "KeyboardInterrupt" in stderr
    until(lambda: all(has_ended(int(pid)) for pid in stdout.split()))


def test_an_executor_goes_on_after_ctrl_c(tmp_path):
    run(f"""
        import pathlib, signal
        executor, gate = ringleader.Executor(1), support.Gate(pathlib.Path({str(tmp_path)!r}))
        future = executor.submit(gate.enter)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            future.result()
        except KeyboardInterrupt:
            gate.open()
        assert future.result() == executor.submit(os.getpid).result()
    """)


def test_the_interpreter_waits_for_pending_calls_and_their_callbacks():
    output = run("""
        executor = ringleader.Executor(1)
        actor = executor.create(list)
        executor.submit(time.sleep, 0.2).add_done_callback(lambda _: print("called back"))
        results = executor.map(abs, range(1000))
    """)
    assert output == "called back\n"


def test_killing_idle_workers_prints_nothing():
    run("""
        for _ in range(3):
            with ringleader.Executor(2) as executor:
                executor.kill_workers()
    """)


def test_workers_end_with_a_parent_that_is_killed():
    process = start("""
        executor = ringleader.Executor(1)
        print(*executor.submit(lambda: (os.getpid(), os.getppid())).result(), flush=True)
        executor.submit(support.hang).result()
    """)
    pids = process.stdout.readline().split()
    process.send_signal(signal.SIGKILL)
    process.communicate()
    until(lambda: len(pids) == 2 and all(map(has_ended, pids)))


def test_a_forked_child_exits_cleanly_and_can_have_its_own_executor():
    run("""
        import numpy as np, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        executor, shared = ringleader.Executor(1), ringleader.share(np.arange(4))
        pending = executor.submit(time.sleep, 0.3)
        pid = os.fork()
        if pid == 0:
            for use in (lambda: executor.submit(abs, 1), pending.result):
                try:
                    use()
                    os._exit(1)
                except RuntimeError as error:
                    assert "fork" in str(error)
            executor.shutdown()
            with ringleader.Executor(1) as own:
                assert own.submit(np.sum, shared).result() == 6
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        assert pending.result() is None and executor.submit(np.sum, shared).result() == 6
    """)


def test_a_task_can_have_an_executor(executor):
    def nested():
        with ringleader.Executor(1) as inner:
            return inner.submit(lambda: 42).result()

    assert executor.submit(nested).result() == 42


def test_a_managers_proxies_work():
    run("""
        import multiprocessing
        with multiprocessing.Manager() as manager, ringleader.Executor(1) as executor:
            queue = manager.Queue()
            executor.submit(lambda it: it.put(1), queue).result()
            assert queue.get() == 1
    """)


def test_blas_threads_are_divided_unless_the_user_has_chosen(monkeypatch):
    def counts(workers):
        with ringleader.Executor(workers) as executor:
            return list(executor.map(os.getenv, ["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]))

    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert counts(2) == ["4", "4"]
    monkeypatch.setenv("MKL_NUM_THREADS", "3")
    assert counts(9) == ["1", "3"]
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert counts(2) == [None, "3"]


def test_workers_fork_from_a_server_that_has_preloaded(tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("import os; importer = os.getpid()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def look():
        assert "PYTHONPATH" not in os.environ
        return sys.modules["heavy"].importer, os.getppid(), sys.modules["numpy.random"].random()

    with ringleader.Executor(2, preload=["heavy", "numpy.random"], max_tasks_per_child=1) as pool:
        importers, servers, numbers = zip(*(pool.submit(look).result() for _ in "abc"), strict=True)
        assert len({*importers, *servers}) == 1 and len(set(numbers)) == 3
        assert len(os.listdir(f"/proc/{servers[0]}/task")) == 1


def test_pending_calls_finish_before_the_programs_exit_handlers():
    output = run("""
        import atexit
        executor = ringleader.Executor(1)
        executor.submit(time.sleep, 0.05)
        future = executor.submit(abs, -1)
        atexit.register(lambda: print(future.done()))
    """)
    assert output == "True\n"


def test_a_lock_that_an_interrupt_has_left_taken_holds_up_no_other_future(single, gate):
    first, second = single.submit(gate.enter), single.submit(abs, -1)
    done = threading.Event()
    second.add_done_callback(lambda _: done.set())
    with first._condition:
        gate.open()
        done.wait()
    assert first.exception() is None
