"""Worker processes that render scenes and stream the file contents back.

Mitsuba installs its own SIGINT handler during a render and returns the incomplete frame as if it
were complete, so it runs only in workers, which have their own process group and write no files.
They are not started by `multiprocessing`, which needs a `__main__` guard in the calling script.
"""

import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import IO, Any, cast

from relightbench.errors import RelightbenchError
from relightbench.utils.parallel import create_progress_bar
from relightbench.utils.resources import get_default_worker_count

_BASE_MEMORY = 600_000_000  # bytes for the libraries and one band of samples
_MEMORY_PER_PIXEL = 400
# Starting a worker costs as much as rendering about this many pixels.
_MIN_PIXELS_PER_WORKER = 8 * 128**2
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


@dataclass(frozen=True)
class RenderTask:
    """A call that runs in a worker.

    Attributes:
        function: A generator of one file content for each of `paths`, as `module:name`.
        arguments: Its positional arguments.
        paths: The relative paths of the files.
    """

    function: str
    arguments: tuple[Any, ...]
    paths: Sequence[str]


class _Worker:
    def __init__(self, log: IO[bytes]) -> None:
        self.log = log  # Dr.Jit prints warnings about backends that are not used.
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, "1")
        # By default, glibc unmaps each freed array, and the next one is page-faulted in again.
        environment |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            process_group=0 if os.name == "posix" else None,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.requests = cast(IO[bytes], self.process.stdin)
        self.responses = cast(IO[bytes], self.process.stdout)

    def run_task(self, task: RenderTask) -> Iterator[tuple[str, bytes]]:
        try:
            pickle.dump((task.function, task.arguments), self.requests)
            self.requests.flush()
            for path in task.paths:
                yield path, pickle.load(self.responses)
        except (EOFError, OSError, pickle.UnpicklingError):
            exit_code = self.process.wait()
            self.log.seek(0)
            lines = self.log.read().decode(errors="replace").splitlines()
            reason = lines[-1] if exit_code > 0 and lines else "it may have run out of memory"
            raise RelightbenchError(
                f"a render worker exited with code {exit_code} on {task.paths[0]}: {reason}"
            ) from None

    def close(self) -> None:
        self.process.kill()
        with suppress(BrokenPipeError):
            self.requests.close()
        self.responses.close()
        self.process.wait()


def run_render_tasks(
    tasks: Sequence[RenderTask],
    on_file: Callable[[str, bytes], None],
    pixel_count: int,
    progress_label: str | None = None,
) -> None:
    """Run `tasks` in one worker for each core, as far as memory allows.

    Args:
        tasks: One task for each scene.
        on_file: Called with the path and the complete content of each file, from several threads.
        pixel_count: The pixels in one image, from which time and memory are estimated.
        progress_label: The label of a progress bar, or None for no bar.

    Raises:
        RelightbenchError: If a worker dies.
    """
    if not tasks:
        return
    worker_count = min(
        get_default_worker_count(_BASE_MEMORY + _MEMORY_PER_PIXEL * pixel_count),
        len(tasks),
        1 + len(tasks) * max(pixel_count, 128**2 // 2) // _MIN_PIXELS_PER_WORKER,
    )
    pending = deque(tasks)
    with ExitStack() as stack:
        bar = stack.enter_context(create_progress_bar(progress_label, len(tasks)))

        def feed_worker(worker: _Worker) -> None:
            with closing(worker):
                for task in _pop_all(pending):
                    for path, content in worker.run_task(task):
                        on_file(path, content)
                    bar.update()

        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(worker_count)]
        pool = stack.enter_context(ThreadPoolExecutor(worker_count))
        futures = []
        for log in logs:
            worker = _Worker(log)
            # After an error or an interrupt, this unblocks the threads before the pool joins them.
            stack.callback(worker.process.kill)
            futures.append(pool.submit(feed_worker, worker))
        for future in as_completed(futures):
            future.result()


def _pop_all(pending: deque[RenderTask]) -> Iterator[RenderTask]:
    with suppress(IndexError):
        while True:
            yield pending.popleft()


def _serve_requests() -> None:
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Mitsuba logs to stdout.
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        for content in pkgutil.resolve_name(function)(*arguments):
            pickle.dump(content, responses)
            responses.flush()


if __name__ == "__main__":
    _serve_requests()
