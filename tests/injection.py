"""Makes one call inside the package raise, to stand for a bug of ours there."""

import os
import random
import sys
import traceback
from collections import Counter
from contextlib import contextmanager

import lightning_gradwatch

PACKAGE = os.path.dirname(lightning_gradwatch.__file__) + os.sep
# The few lines that contain failures, detach, or count the meetings of the ranks have nothing behind them.
LAST_RESORT = ("errors.py", "ranks.py", "hooks.py")
DETACHES = {"detach", "remove", "leave_stack", "_pop_all", "_push_all", "stop_listening"}
CONTAINS = {"contained", "_guarded", "_record", "_starts", "_ends", "_module_starts"}
COUNTS_MEETINGS = {
    *("on_fit_start", "on_train_batch_end", "on_before_optimizer_step", "batch_ends", "before_clipping", "finish"),
    *("step_ends", "agree", "end_step_together", "end_fit_together", "add_up_shards", "_run_synced", "_close"),
}


class Injected(Exception):
    pass


def _ours(frame):
    return frame is not None and frame.f_code.co_filename.startswith(PACKAGE)


def _place(frame):
    code = frame.f_code
    return code.co_filename.removeprefix(PACKAGE), code.co_name, code.co_firstlineno


@contextmanager
def _tracing(on_call):
    def trace(frame, event, argument):
        if _ours(frame) and not frame.f_code.co_name.startswith("<"):
            on_call(frame)

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


def targets(run, *, others, seed=0, distributed=False):
    """The first, the last and a random call of each entry point that `run` uses, and calls of `others` functions."""
    calls, entries = Counter(), set()

    def note(frame):
        callers, caller = [], frame.f_back
        while _ours(caller):
            callers.append(caller)
            caller = caller.f_back
        place = _place(frame)
        if not callers or place[0].endswith(LAST_RESORT) or place[1] in DETACHES | CONTAINS:
            return
        if (
            distributed
            and place[1] in COUNTS_MEETINGS
            and place[0].endswith(("callbacks.py", "session.py", "watcher.py", "exchange.py"))
        ):
            return
        if any(_place(caller)[1] in ("__init__", "_unwrap_optimizer") for caller in callers[-1:]):
            return  # checking the arguments is meant to raise
        calls[place] += 1
        if place[0].endswith(
            ("callbacks.py", "session.py", "exchange.py", "plain_loop.py", "watcher.py", "results.py")
        ):
            entries.add(place)

    with _tracing(note):
        run()
    chance = random.Random(seed)
    deeper = sorted(set(calls) - entries)
    chosen = [*sorted(entries), *chance.sample(deeper, min(others, len(deeper)))]
    return [(place, chance.choice([1, calls[place], chance.randint(1, calls[place])])) for place in chosen]


@contextmanager
def failing(place, number):
    """Yields a list that, once the call has failed, holds the files that were on the stack."""
    calls, failed = 0, []

    def fail(frame):
        nonlocal calls
        if _place(frame) == place and _ours(frame.f_back) and (calls := calls + 1) == number:
            failed.extend(_place(caller)[0] for caller, _ in traceback.walk_stack(frame) if _ours(caller))
            raise Injected(place)

    with _tracing(fail):
        yield failed
