"""joblib, scikit-learn, Dask and a notebook's kernel."""

import os
import sys

import joblib
import numpy as np
import pytest
from support import hang, segfault

import ringleader
import ringleader.joblib


@pytest.fixture
def backend():
    with joblib.parallel_config(backend="ringleader", n_jobs=2):
        yield


def test_joblib(backend):
    parallel, delayed = joblib.Parallel, joblib.delayed
    assert parallel()(delayed(lambda n: n * n)(n) for n in range(999)) == [
        n * n for n in range(999)
    ]
    [first], [second] = (parallel()([delayed(os.getppid)()]) for _ in range(2))
    assert first == second != os.getppid()
    unordered = parallel(return_as="generator_unordered")(delayed(abs)(-n) for n in range(9))
    assert sorted(unordered) == list(range(9))
    with parallel() as reused:
        for failing, error in [
            (lambda: 1 / 0, ZeroDivisionError),
            (segfault, ringleader.WorkerDied),
        ]:
            with pytest.raises(error):
                reused([delayed(failing)(), delayed(hang)()])
        assert reused([delayed(abs)(-1)]) == [1]


def test_scikit_learn(backend):
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import cross_val_score

    rng = np.random.default_rng(1)
    x = rng.normal(size=(3000, 8))
    y = x.sum(axis=1) + rng.normal(size=3000)
    scores = cross_val_score(Ridge(), x, y, n_jobs=2)
    assert scores == pytest.approx(cross_val_score(Ridge(), x, y, n_jobs=1))
    pids = cross_val_score(Ridge(), x, y, scoring=lambda *_: os.getpid(), n_jobs=2)
    assert os.getpid() not in pids


def test_dask(executor):
    import dask
    import dask.array

    total = (dask.array.arange(1_000_000, chunks=100_000) * 2).sum()
    assert total.compute(scheduler=executor) == 999_999_000_000
    assert dask.delayed(os.getpid)().compute(scheduler=executor) != os.getpid()


def test_a_notebook(tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.kernel_spec.argv[:1] = [sys.executable, "-P"]
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()
    client.start_channels()

    def cell(source, on_text=lambda: None):
        texts = []

        def collect(message):
            if message["msg_type"] == "stream":
                texts.append(message["content"]["text"])
                on_text()

        reply = client.execute_interactive(source, output_hook=collect)["content"]
        return "".join(texts) + reply.get("ename", "")

    try:
        client.wait_for_ready()
        assert cell("import logging, time, ringleader; executor = ringleader.Executor(2)") == ""
        cell("class Box:\n def __init__(self, n): self.n = n * gain")
        cell("gain = 2\ndef work(n): print('working'); return Box(n)")
        show = "box = executor.submit(work, 3).result(); print(box.n, type(box) is Box)"
        assert cell(show) == "working\n6 True\n"
        cell("gain = 5")
        assert cell(show) == "working\n15 True\n"
        assert cell("executor.submit(logging.getLogger('a').warning, 'look').result()") == "look\n"
        stuck = "executor.submit(lambda: print('stuck') or time.sleep(600)).result()"
        assert cell(stuck, manager.interrupt_kernel) == "stuck\nKeyboardInterrupt"
        assert cell(show) == "working\n15 True\n"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
