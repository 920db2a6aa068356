"""Objects in processes of their own."""

import concurrent.futures as cf
import os
import threading

import numpy as np
import pytest
from support import hang, has_ended, identity, segfault, until

import ringleader


class Counter:
    def __init__(self, start=0, *, farewell=None):
        self.count, self.farewell = int(start), farewell

    def add(self, amount=1):
        self.count += amount
        return self.count

    def run(self, function, *arguments):
        return function(*arguments)

    def __call__(self):
        return self.count

    def __del__(self):
        if getattr(self, "farewell", None):
            self.farewell.touch()


def test_methods_run_in_order_and_keep_the_state(executor):
    counter = executor.create(Counter, 10)
    futures = [counter.add(amount=2) for _ in range(2000)]
    assert [it.result() for it in futures] == list(range(12, 4012, 2))
    assert isinstance(counter.add("text").exception(), TypeError)
    assert counter().result() == 4010 and dir(counter) == ["add", "run"]
    image = ringleader.empty(3)
    counter.run(np.ndarray.fill, image, 1).result()
    assert image.all()
    with pytest.raises(AttributeError, match="Counter has no method 'count'"):
        counter.count()


def test_create_raises_what_the_constructor_does(executor):
    with pytest.raises(ValueError, match="invalid literal") as caught:
        executor.create(Counter, "ten")
    assert "in __init__" in str(caught.value.__cause__)

    class Crashing:
        def __init__(self, how):
            how()

    with pytest.raises(ringleader.WorkerDied, match="`Crashing`"):
        executor.create(Crashing, segfault)
    with pytest.raises(ringleader.TimedOut):
        executor.options(timeout=0.1).create(Crashing, hang)


def test_tasks_and_other_actors_can_call_it(executor):
    counter, other = executor.create(Counter), executor.create(Counter)
    counts = executor.map(lambda it: it.add().result(), [counter] * 50)
    assert sorted(counts) == list(range(1, 51))
    assert other.run(lambda: cf.wait([counter.add()]).done.pop().result()).result() == 51
    assert executor.submit(identity, counter).result().add().result() == 52


def test_it_shares_no_fate_with_the_pool(single):
    counter = single.create(Counter)
    single.submit(segfault).exception()
    assert counter.add().result() == 1
    error = counter.run(segfault).exception()
    assert (type(error), error.function) == (ringleader.WorkerDied, "Counter.run")
    assert isinstance(counter.add().exception(), ringleader.WorkerDied)
    assert single.submit(abs, -1).result() == 1


def test_it_can_be_restarted(executor):
    counter = executor.options(restarts=1).create(Counter, 5)
    assert counter.add().result() == 6
    counter.run(segfault).exception()
    assert counter.add().result() == 6
    counter.run(segfault).exception()
    assert isinstance(counter.add().exception(), ringleader.WorkerDied)


def test_its_methods_have_the_timeout(executor):
    event = executor.options(timeout=1).create(threading.Event)
    assert isinstance(event.wait().exception(), ringleader.TimedOut)


def test_it_ends_with_its_last_handle_but_not_before_its_calls(executor, gate, tmp_path):
    counter = executor.create(Counter, farewell=tmp_path / "farewell")
    running, cancelled, queued = counter.run(gate.enter), counter.add(5), counter.add()
    assert cancelled.cancel()
    del counter
    gate.open()
    assert queued.result() == 1
    until(lambda: has_ended(running.result()))
    assert (tmp_path / "farewell").exists()


def test_it_ends_with_the_executor(single):
    counter = single.create(Counter)
    pid, stuck = counter.run(os.getpid).result(), counter.run(hang)
    until(stuck.running)
    single.kill_workers()
    single.shutdown()
    assert isinstance(stuck.exception(), ringleader.WorkerDied) and has_ended(pid)
    with pytest.raises(RuntimeError, match="after shutdown"):
        counter.add()


def test_killing_the_workers_reaches_an_actor_that_has_restarted(single, gate):
    class Fragile:
        def crash(self):
            os._exit(3)

        def enter(self):
            gate.enter()

    actor = single.options(restarts=1).create(Fragile)
    assert isinstance(actor.crash().exception(), ringleader.WorkerDied)
    stuck = actor.enter()
    until(gate.has_entered)
    single.kill_workers()
    assert isinstance(stuck.exception(), ringleader.WorkerDied)
