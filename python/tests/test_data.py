"""Arrays, tables and shared memory."""

import os
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import identity, run

import ringleader


def is_in_shared_memory(address):
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "ringleader-heap" in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


def read_only(array):
    array.flags.writeable = False
    return array


def arrays(size):
    grid = np.arange(size * 6).reshape(size, 6)
    return [
        grid,
        np.asfortranarray(grid),
        grid[::-2, 1::2],
        read_only(grid.copy()),
        np.broadcast_to(np.arange(6.0), (size, 6)),
        grid.astype("datetime64[s]"),
        grid.astype(">f4"),
        np.ones(size, [("a", "u1"), ("b", "f8", 2)]),
        grid.astype("U7"),
    ]


@pytest.mark.parametrize("array", [*arrays(0), *arrays(4), *arrays(20_000), np.array(1.5)])
def test_an_array_arrives_as_a_writable_copy(executor, array):
    def work(array):
        before = array.copy()
        array[...] = np.zeros((), array.dtype)
        return read_only(before), is_in_shared_memory(array.ctypes.data)

    original = array.copy()
    result, was_shared = executor.submit(work, array).result()
    assert np.array_equal(result, original) and np.array_equal(array, original)
    assert result.dtype == array.dtype and result.flags.writeable
    assert was_shared == is_in_shared_memory(result.ctypes.data) == (array.nbytes > 100_000)


def test_other_values_keep_their_types(executor):
    values = [
        np.array([{}, None] * 9000),
        np.ma.masked_less(np.arange(9000), 5),
        np.array(["a", "bb"] * 9000, np.dtypes.StringDType()),
        bytearray(b"x" * 100_000),
        b"y" * 5_000_000,
        "z" * 100_000,
        list(range(100_000)),
    ]
    for sent, received in zip(values, executor.map(identity, values), strict=True):
        assert type(sent) is type(received) and repr(sent) == repr(received)


def test_small_values_of_every_length(executor):
    values = [None, True, 1.5, -1 << 70, (), [], {}, *(it * n for n in range(40) for it in "a\0é")]
    assert list(executor.map(identity, values)) == values
    assert list(executor.map(identity, map(bytes, range(40)))) == list(map(bytes, range(40)))


def test_arguments_are_copied_when_they_are_submitted(single, gate):
    array = np.zeros(100_000)
    single.submit(gate.enter)
    future = single.submit(np.max, array)
    array += 1
    gate.open()
    assert future.result() == 0


def test_each_worker_has_its_own_copy_of_an_array_in_a_function():
    array = np.zeros(100_000)

    def mark(_):
        array[0] = array[0] or os.getpid()
        return array[0] == os.getpid()

    with ringleader.Executor(2, max_tasks_per_child=2) as executor:
        assert all(executor.map(mark, range(8)))


def frame(rows=50_000):
    numbers = np.arange(rows)
    times = pd.date_range("2020", periods=rows, freq="s", tz="UTC")
    kinds = pd.Categorical(numbers % 3)
    return pd.DataFrame({"n": numbers, "text": numbers.astype(str), "time": times, "kind": kinds})


def test_pandas_and_arrow(executor):
    def change(frame):
        frame.loc[0, "n"] = -1
        return frame

    sent, table = frame(), pa.table(frame())
    received = executor.submit(change, sent).result()
    assert is_in_shared_memory(received["n"].to_numpy().ctypes.data)
    assert received.loc[0, "n"] == -1
    received.loc[0, "n"] = 0
    pd.testing.assert_frame_equal(received, sent)
    received = executor.submit(identity, table).result()
    assert received == table and is_in_shared_memory(received["n"].chunk(0).buffers()[1].address)


@pytest.mark.parametrize("array", [*arrays(1), *arrays(20_000)])
def test_a_shared_array_and_its_views_are_never_copied(executor, array):
    shared = ringleader.share(array)
    assert np.array_equal(shared, array) and not np.shares_memory(shared, array)
    for view in (shared, shared[::-2], shared.T, ringleader.share(shared)):
        back = executor.options(retries=1).submit(identity, {"inside": view}).result()["inside"]
        assert back.__array_interface__ == view.__array_interface__
        assert np.shares_memory(back, shared) and not back.flags.writeable


def test_a_shared_array_cannot_be_written(executor):
    shared = ringleader.share(np.zeros(3))
    with pytest.raises(ValueError, match="read-only"):
        executor.submit(shared.fill, 1).result()
    with pytest.raises(ValueError, match="WRITEABLE"):
        shared.flags.writeable = True
    assert pickle.loads(pickle.dumps(shared)).tolist() == [0, 0, 0]


def test_frames_and_tables_can_be_shared(executor):
    shared = ringleader.share(frame())
    back = executor.submit(identity, shared).result()
    assert back.equals(frame()) and np.shares_memory(back["n"].to_numpy(), shared["n"].to_numpy())
    table = ringleader.share(pa.table(frame()))
    back = executor.submit(identity, table).result()
    addresses = [it["text"].chunk(0).buffers()[2].address for it in (table, back)]
    assert back == pa.table(frame()) and addresses[0] == addresses[1]


def test_tasks_write_to_the_memory_of_empty(executor):
    image = ringleader.empty((40, 30), "uint8")
    assert not image.any()
    list(executor.map(np.ndarray.fill, image.T, range(30)))
    assert (image == np.arange(30)).all()
    executor.submit(lambda: image[::-1].fill(7)).result()
    assert (image == 7).all()
    assert ringleader.empty(0).size == 0 and ringleader.empty(()).shape == ()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((-1,), ValueError),
        ((1.5,), TypeError),
        ((1, object), TypeError),
        ((1 << 50,), MemoryError),
        (((1 << 40, 1 << 40),), MemoryError),
    ],
)
def test_empty_refuses(arguments, error):
    with pytest.raises(error):
        ringleader.empty(*arguments)


def test_arrays_outlast_their_maker_and_the_executor(executor):
    def make():
        written = ringleader.empty(100_000)
        written[:] = 1
        return written, ringleader.share(np.full(100_000, 2)), np.full(100_000, 3)

    with ringleader.Executor(1) as first:
        made = first.submit(make).result()
        first.submit(os._exit, 1).exception()
    del first
    executor.submit(made[0][:1].fill, 100_001).result()
    assert list(executor.map(np.sum, made)) == [200_000, 200_000, 300_000]


def test_memory_is_used_again():
    run("""
        import gc, numpy as np
        gc.disable()
        def heap():
            fds = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
            return sum(os.stat(it).st_blocks * 512 for it in fds if os.path.exists(it))
        with ringleader.Executor(1) as executor:
            array = np.ones(1 << 19)
            for _ in range(100):
                executor.submit(np.negative, array).result()
                executor.submit(support.identity, ringleader.share(array)).result()
            assert array.nbytes < heap() < 20 * array.nbytes, heap()
    """)


def test_sharing_a_writable_array_makes_a_read_only_copy():
    writable = ringleader.empty(10)
    copy = ringleader.share(writable)
    writable[:] = 1
    assert not copy.flags.writeable and not copy.any()
