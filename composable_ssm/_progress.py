"""Progress output for slow calls: on a terminal or in a notebook, and never in a file or a pipe."""

import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy from tqdm import tqdm

# A call shows nothing for this long, and then redraws its line at this interval.
_DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.5
# Held by the outermost slow call of the process, since all of them would draw on one line.
_LINE_LOCK = threading.Lock()
# The start time of each progress bar. A visible bar has priority over the elapsed time.
_BAR_START_TIMES: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
_BAR_LOCK = threading.Lock()


def _is_interactive() -> bool:
    """Return whether stderr is a terminal, or the output of a Jupyter cell."""
    stream = sys.stderr
    is_notebook = type(stream).__module__ == "ipykernel.iostream"
    return is_notebook or (hasattr(stream, "isatty") and stream.isatty())


def create_progress_bar(total: int, label: str, *, enabled: bool) -> Any:
    """Return a bar that appears after two seconds, for work of ``total`` known steps."""
    is_disabled = not (enabled and _is_interactive())
    bar = tqdm(
        total=total, desc=label, delay=_DELAY_SECONDS, leave=False, position=0, disable=is_disabled
    )
    if not is_disabled:
        with _BAR_LOCK:
            _BAR_START_TIMES[bar] = time.monotonic()
    return bar


def _has_visible_bar() -> bool:
    with _BAR_LOCK:
        return any(
            not bar.disable and bar.n and time.monotonic() - start_time > _DELAY_SECONDS
            for bar, start_time in _BAR_START_TIMES.items()
        )


def _draw_elapsed_time(label: str, finished: threading.Event) -> None:
    """Redraw ``label`` and the elapsed seconds until ``finished`` is set, and then erase them."""
    start_time = time.monotonic()
    line = ""
    timeout = _DELAY_SECONDS
    while not finished.wait(timeout):
        timeout = _REFRESH_SECONDS
        if not _has_visible_bar():
            line = f"{label}: {time.monotonic() - start_time:.0f} s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
    if line:
        print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)


@contextmanager
def show_elapsed_time(label: str, *, enabled: bool = True) -> Iterator[None]:
    """Show ``label`` and the elapsed time if the block runs for over two seconds.

    Only the outermost block shows anything, and with ``enabled=False`` it silences those within.
    As a decorator it adds a frame to the stack, so a function that warns uses a ``with`` block.
    """
    if not (_is_interactive() and _LINE_LOCK.acquire(blocking=False)):
        yield
        return
    finished = threading.Event()
    thread = threading.Thread(target=_draw_elapsed_time, args=(label, finished), daemon=True)
    try:
        if enabled:
            thread.start()
        yield
    finally:
        _LINE_LOCK.release()
        finished.set()
        if thread.is_alive():
            thread.join()
