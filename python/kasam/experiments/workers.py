"""Runs independent jobs on several cores, behind one progress bar."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from typing import Any

import torch
from tqdm import tqdm

Advance = Callable[[int], object]
Job = Callable[[Advance], None]
"""Picklable. It saves its own results, and reports each amount of work that it has done."""

_work_done: Any = None


def run_jobs(jobs: Sequence[Job], workers: int, bar: tqdm) -> None:
    """Runs the jobs in single-threaded processes, or in this process if one worker is enough."""
    workers = min(workers, len(jobs))
    if workers <= 1:
        for job in jobs:
            job(bar.update)
        return
    context = multiprocessing.get_context("spawn")
    work_done = context.Value("q", bar.n)
    lifeline, our_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (work_done, lifeline))
    try:
        pending = {pool.submit(_run, job) for job in jobs}
        while pending:
            finished, pending = wait(pending, timeout=0.5, return_when=FIRST_EXCEPTION)
            for future in finished:
                future.result()
            bar.update(work_done.get_obj().value - bar.n)
        pool.shutdown()
    finally:
        our_end.close()
        pool.shutdown(cancel_futures=True)


def _start_worker(work_done: Any, lifeline: Any) -> None:
    global _work_done
    _work_done = work_done
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_when_cut, args=(lifeline,), daemon=True).start()


def _exit_when_cut(lifeline: Any) -> None:
    """The pipe closes when the parent gives up or is killed, so no worker outlives it."""
    multiprocessing.connection.wait([lifeline])
    os._exit(1)


def _run(job: Job) -> None:
    job(_advance)


def _advance(amount: int) -> None:
    with _work_done.get_lock():
        _work_done.value += amount
