"""Functions and classes that travel by value."""

import functools
import os

from support import run


class Counted:
    pickled = 0

    def __reduce__(self):
        Counted.pickled += 1
        return object, ()


def test_a_function_is_pickled_once_for_a_map_and_loaded_once_by_each_worker(executor):
    marker = functools.partial(lambda counted, _: id(counted), Counted())
    assert len(set(executor.map(marker, range(200)))) <= 2 and Counted.pickled == 1


def test_a_submitted_callable_with_state_is_a_fresh_copy(single):
    items = [1]
    append = lambda: items.append(2) or len(items)  # noqa: E731
    assert [single.submit(append).result() for _ in range(3)] == [2, 2, 2]


def test_a_function_is_never_stale():
    run("""
        executor = ringleader.Executor(1)
        def check(function, *arguments):
            expected = function(*arguments)
            for _ in range(2):
                assert executor.submit(function, *arguments).result() == expected
                assert list(executor.map(lambda _: function(*arguments), "a")) == [expected]

        gain, table = 1, {"a": 1}
        def helper(): return gain
        def scaled(n=1, *, offset=0): return n * helper() + offset + getattr(scaled, "extra", 0)
        def look_up(): return table["a"]
        check(scaled); check(look_up)
        gain = 2; check(scaled)
        gain = 2.5; check(scaled)
        def helper(): return -gain
        check(scaled)
        scaled.__defaults__ = (3,); check(scaled)
        scaled.__kwdefaults__["offset"] = 4; check(scaled)
        scaled.extra = 5; check(scaled)
        scaled.__code__ = (lambda n, *, offset: 6).__code__; check(scaled)
        table["a"] = 7; check(look_up)

        def outer():
            n = 1
            inner = lambda: n
            check(inner)
            n = 2
            check(inner)
        outer()

        def early(): return late
        assert isinstance(executor.submit(early).exception(), NameError)
        late = 8; check(early)

        gain = 1; check(helper)
        gain = 9; check(lambda: gain)
        gain = 1; check(helper)

        class Shape:
            sides = 3
            def count(self): return self.sides * gain
        count = lambda shape: shape.count()
        check(count, Shape())
        Shape.sides = 4; check(count, Shape())
        gain = 10; check(count, Shape())
        Shape.count = lambda self: 11; check(count, Shape())
    """)


def test_the_globals_that_an_initializer_or_a_task_sets_stay_in_the_worker():
    run("""
        import threading
        model, state, calls, cache, gain = None, {}, 0, None, 1
        def initialize(name):
            global model, unheard_of
            model, unheard_of, state["lock"] = name * gain, 1, threading.Lock()
        def work():
            global calls
            calls += 1
            return model, unheard_of, state["lock"].locked(), gain
        def load_once():
            global cache
            cache = cache or os.urandom(8)
            return cache
        with ringleader.Executor(1, initializer=initialize, initargs=["net"]) as executor:
            call = lambda function: executor.submit(function).result()
            assert call(work) == ("net", 1, False, 1)
            first, gain = call(load_once), 2
            assert call(work) == ("net", 1, False, 2)
            assert call(lambda: (calls, cache)) == (2, first) and call(load_once) == first
            calls = 10
            assert call(lambda: calls) == 10
        assert (model, state, cache) == (None, {}, None)
    """)


def test_classes_of_main_come_back_as_themselves_and_unchanged():
    run("""
        import abc, collections, dataclasses, enum, typing
        gain = 1
        class Base(abc.ABC):
            @abc.abstractmethod
            def scaled(self): ...
        @dataclasses.dataclass(frozen=True)
        class Point(Base):
            x: int
            def scaled(self): return self.x * gain
        class Color(enum.Enum):
            RED = 1
        class Pair(typing.NamedTuple):
            point: Point
            color: Color
        @dataclasses.dataclass(frozen=True)
        class Refusal(Exception):
            pass
        def refuse(): raise Refusal
        SENTINEL = object()
        def is_default(value=SENTINEL): return value is SENTINEL

        with ringleader.Executor(2) as executor:
            method, pairs = Point.scaled, [Pair(Point(n), Color.RED) for n in range(50)]
            assert list(executor.map(support.identity, pairs)) == pairs
            made = executor.submit(lambda: Pair(Point(2), Color.RED)).result()
            assert type(made) is Pair and made.color is Color.RED and isinstance(made.point, Base)
            assert type(executor.submit(refuse).exception()) is Refusal
            gain = 3
            assert Point.scaled is method and made.point.scaled() == 6
            assert all(executor.submit(is_default).result() for _ in range(3))

            def make():
                class Local:
                    def get(self): return gain
                return Local()
            local = executor.submit(make).result()
            assert [it.get() for it in executor.map(support.identity, [local] * 9)] == [3] * 9
    """)


def test_cached_functions_and_plain_pickle_work_in_a_task():
    run("""
        import functools, pickle
        @functools.cache
        def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        class Model: pass
        with ringleader.Executor(1) as executor:
            assert executor.submit(fibonacci, 90).result() == fibonacci(90)
            saved = executor.submit(lambda: pickle.dumps(Model())).result()
            assert type(pickle.loads(saved)) is Model
    """)


def test_a_new_worker_gets_a_function_that_has_long_been_in_use(single):
    double = lambda n: os._exit(1) if n == 20 else 2 * n  # noqa: E731
    futures = [single.submit(double, n) for n in range(40)]
    del double
    # These push it out of every cache.
    for n in range(300):
        single.submit(lambda n=n: n)
    assert [it.result() for it in futures[21:]] == list(range(42, 80, 2))


def test_an_unchanged_function_and_its_classes_are_not_pickled_again():
    run("""
        import collections, dataclasses, enum, marshal
        @dataclasses.dataclass(frozen=True, order=True)
        class Point:
            x: int = 0
            tags: list = dataclasses.field(default_factory=list)
        Pair, Color = collections.namedtuple("Pair", "a b"), enum.Enum("Color", "RED")
        def move(point): return Pair(Point(point.x + 1), Color.RED)
        with ringleader.Executor(1) as executor:
            for n in range(4):
                assert executor.submit(move, Point(n)).result() == move(Point(n))
                if n == 1:
                    del marshal.dumps
    """)


def test_a_script_needs_no_main_guard_and_finds_the_modules_beside_it(tmp_path):
    (tmp_path / "beside.py").write_text("def answer(): return 42")
    (tmp_path / "script.py").write_text(
        "import ringleader, beside\n"
        "print('once', ringleader.Executor(2).submit(beside.answer).result())"
    )
    script = str(tmp_path / "script.py")
    assert run(f"os.execv(sys.executable, [sys.executable, {script!r}])", cwd="/") == "once 42\n"


def test_a_kept_function_brings_back_its_classes_and_loses_deleted_globals():
    run("""
        executor = ringleader.Executor(1)
        call = lambda function: executor.submit(function).result()
        class Config:
            x = 1
        def first(): return Config.x
        def second(): return Config.x
        assert call(first) == 1
        Config.x = 2
        assert call(second) == 2
        Config.x = 1
        assert call(first) == 1

        def total(): return sum([1, 2])
        assert call(total) == 3
        sum = 5
        assert call(lambda: sum) == 5
        del sum
        assert call(total) == 3
    """)


def test_what_an_initializer_sets_on_a_class_or_a_function_stays():
    run("""
        class State:
            db, cache, gain = None, {}, 1
        def work(): return State.db, State.cache, State.gain, work.name
        def initialize():
            State.db, State.cache["key"], work.name = "open", 1, "named"
        with ringleader.Executor(1, initializer=initialize) as executor:
            assert executor.submit(work).result() == ("open", {"key": 1}, 1, "named")
            State.gain = 2
            assert executor.submit(work).result() == ("open", {"key": 1}, 2, "named")
    """)


def test_a_closure_starts_each_call_from_the_submitters_values(single):
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    assert [single.submit(step).result() for _ in range(3)] == [1, 1, 1]
