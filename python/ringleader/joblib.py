"""Importing this registers the joblib backend `ringleader`, which scikit-learn can then use.

>>> import joblib, ringleader.joblib
>>> with joblib.parallel_config(backend="ringleader", n_jobs=2):
...     joblib.Parallel()(joblib.delayed(abs)(n) for n in (-1, -2))
[1, 2]

Further arguments of `parallel_config`, such as `preload` and `hosts`, go to the `Executor`.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, FallbackToBackend, SequentialBackend

from ._executor import Executor
from ._future import Future

__all__ = ["Backend"]

# The executor that the latest loop has left, with its arguments. Starting workers and importing
# scikit-learn in them takes longer than many loops do.
_idle: list[tuple[dict[str, Any], Executor]] = []
_lock = threading.Lock()

os.register_at_fork(after_in_child=_idle.clear)


class Backend(AutoBatchingMixin, joblib.ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's batches on an `Executor`."""

    supports_retrieve_callback = True

    _executor: Executor | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs must not be 0")
        if n_jobs is None:
            return 1
        return n_jobs if n_jobs > 0 else max(int(joblib.cpu_count()) + 1 + n_jobs, 1)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **_: object) -> int:
        n_jobs = self.effective_n_jobs(n_jobs)
        if n_jobs == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        self.parallel = parallel
        local = None if self.backend_kwargs.get("hosts") else n_jobs
        self._arguments = {"max_workers": local, **self.backend_kwargs}
        with _lock:
            arguments, idle = _idle.pop() if _idle else (None, None)
        self._executor = idle if arguments == self._arguments else Executor(**self._arguments)
        assert self._executor is not None
        return max(n_jobs, self._executor._max_workers)

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Any], object] | None = None
    ) -> Future[Any]:
        assert self._executor is not None
        future = self._executor.submit(func)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def terminate(self) -> None:
        if self._executor is not None:
            with _lock:
                _idle[:] = [(self._arguments, self._executor)]
        self._executor = None
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._executor is not None:
            self._executor.kill_workers()
        self._executor = None
        if ensure_ready:
            self.configure(self.parallel.n_jobs, self.parallel)


joblib.register_parallel_backend("ringleader", Backend)
