"""Thread pools and progress bars."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

from tqdm import tqdm

from relightbench.utils.resources import get_default_worker_count


def create_progress_bar(
    label: str | None, total: int, initial: int = 0, in_bytes: bool = False
) -> "tqdm[NoReturn]":
    """Return a bar on stderr, disabled if `label` is empty, and redrawn every 30 s in a log."""
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        disable=not label,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        miniters=1,  # The adaptive default stops redrawing after a burst of fast updates.
        unit="B" if in_bytes else "it",
        unit_scale=in_bytes,
    )


def map_with_prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], pool: ThreadPoolExecutor, prefetch_count: int
) -> Iterator[R]:
    """Yield `function(item)` for each of `items` in order, at most `prefetch_count` ahead."""
    pending = deque[Future[R]]()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > prefetch_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def map_in_threads[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    worker_count: int | None = None,
    progress_label: str | None = None,
) -> list[R]:
    """Return `function(item)` for each of `items` in order, computed in a thread pool.

    Threads suffice because decoding, Numba and BLAS release the GIL. Unlike processes, they need
    no `__main__` guard in the caller's script.

    Args:
        function: A thread-safe function. Its first exception cancels the pending items.
        items: Its arguments.
        worker_count: The number of threads; by default one per CPU.
        progress_label: The label of a progress bar on stderr, or None for no bar.
    """
    pool = ThreadPoolExecutor(worker_count or get_default_worker_count())
    try:
        results = []
        with create_progress_bar(progress_label, len(items)) as progress_bar:
            for result in pool.map(function, items):
                results.append(result)
                progress_bar.update()
        return results
    finally:
        pool.shutdown(cancel_futures=True)
