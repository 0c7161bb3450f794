"""Prints where GradWatch's time and memory go, as Markdown tables. It needs Linux."""

import os
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial, partialmethod
from pathlib import Path
from unittest.mock import patch

import models
import numpy as np
from overhead import LOG_EVERY, SHAPES, hush, milliseconds, table

PARTS = {
    "Plan, and note the model's structure": ["begin"],
    "Before and after backward": ["before_backward", "after_backward"],
    "Norms and statistics": ["before_clipping"],
    "History, and fingerprints before the update": ["before_update"],
    "Fingerprints after the update": ["after_update"],
    "Record": ["end"],
    "Checks": ["_judge"],
    "Outputs": ["_publish"],
}
"""The methods of the watcher that make up each part. The last two run inside `end`."""


def time_by_part(build, period, rounds):
    """Milliseconds by step and part; and last, what is added to the whole step. Each keeps its best time."""
    from lightning_gradwatch.engine.watcher import Watcher

    def timed(watcher, method, part, *args, **kwargs):
        start = time.perf_counter()
        method(watcher, *args, **kwargs)
        spent[watcher._step][part] += 1e3 * (time.perf_counter() - start)

    timers = {
        name: partialmethod(timed, getattr(Watcher, name), part)
        for part, names in enumerate(PARTS.values())
        for name in names
    }
    plain, watched = [], []
    for _ in range(rounds):
        plain.append(milliseconds(build, "none", period, "cpu")[:, 0])
        whole = milliseconds(build, "GradWatch", period, "cpu")[:, 0]
        spent = defaultdict(lambda: np.zeros(len(PARTS)))
        with patch.multiple(Watcher, **timers):  # in a run of its own, as the timers cost time too
            milliseconds(build, "GradWatch", period, "cpu")
        watched.append([[*spent[step], whole[step]] for step in range(len(whole))])
    best = np.min(watched, 0)
    best[:, -4] -= best[:, -3] + best[:, -2]
    best[:, -1] -= np.min(plain, 0)
    return best


def time_table():
    tiny = time_by_part(*SHAPES["tiny"])
    columns = {
        "tiny, ordinary step": np.median(tiny[LOG_EVERY + 1 : 2 * LOG_EVERY - 2], 0),
        "tiny, logging step": tiny[2 * LOG_EVERY - 1],
        "GPT-2, logging step": time_by_part(SHAPES["gpt2-short"][0], 3, 2)[8],
        "9,000 operations, traced step": time_by_part(models.unrolled, 1, 3)[1],
        "20,000 tensors, first three steps": time_by_part(partial(models.residual, 10_000, 4, 2), 1, 1)[:3].sum(0),
    }
    times = [[*column[:-1], column[-1] - column[:-1].sum(), column[-1]] for column in columns.values()]
    names = [*PARTS, "The rest: hooks, and the tracer", "In all"]
    rows = [
        [name, *(f"{ms:.3f}" if ms < 1 else f"{ms:.3g}" if ms < 100 else f"{ms:,.0f}" for ms in row)]
        for name, *row in zip(names, *times, strict=True)
    ]
    table("Milliseconds", ["Part", *columns], rows)


def peak_megabytes(stage):
    """Each stage adds to the one before."""
    from watchers import WATCHERS

    if stage > 0:
        from lightning_gradwatch import GradWatch

        WATCHERS["GradWatch"] = partial(GradWatch, report=stage > 2, verbose=False)
    milliseconds(SHAPES["heavy"][0], "GradWatch" if stage > 1 else "none", 3, "cpu")
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def memory_table():
    # Without this threshold, freed tensors stay with the allocator and hide what is added.
    run = partial(subprocess.check_output, env={**os.environ, "MALLOC_MMAP_THRESHOLD_": "131072"})
    peaks = [float(run([sys.executable, __file__, str(stage)]).split()[-1]) for stage in range(4)]
    names = ["Importing the package", "Watching", "Drawing and writing the reports"]
    table(
        "Peak memory on heavy", ["Part", "MB"], [[n, f"{mb:.1f}"] for n, mb in zip(names, np.diff(peaks), strict=True)]
    )


if __name__ == "__main__":
    hush()
    if len(sys.argv) > 1:
        print(peak_megabytes(int(sys.argv[1])))
    else:
        time_table()
        memory_table()
