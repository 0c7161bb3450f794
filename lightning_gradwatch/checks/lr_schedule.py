from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from ..ledger.check import Check, proven
from ..naming import count, format_number
from ..record.facts import Fact, Job
from ..record.setup import Schedule, SchedulerState
from ..record.step import StepRecord
from ..record.suspicion import SHORT_FIT, Cause, Suspicion

_FAR_TOO_LONG = 5
"""A schedule this many times as long as the recipe was sized in other units."""
_REAL_RUN = 100
"""A fit of fewer steps is a trial, which may well end inside its warm-up."""
_EPOCHS_UNSTEPPED = 3
_SPENT, _EARLY = 1e-3, 0.25
"""A rate below this share of its base, within this share of the run, is a schedule that has ended too soon."""
_SAME_RATE = 0.01
_LOWER_IS_BETTER = {"loss", "err", "error", "mse", "rmse", "mae", "perplexity", "ppl"}
_HIGHER_IS_BETTER = {"acc", "accuracy", "auc", "auroc", "f1", "iou", "miou", "dice", "precision", "recall", "bleu"}
_HIGHER_IS_BETTER |= {"psnr", "ssim", "reward"}
_WORD = re.compile(r"[Ff]1|IoU|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
"""A word of a metric's name, in snake case or camel case."""
_MISFIT = "does not fit the run"
_PER_STEP = (
    'if it is sized in steps, return `{"scheduler": ..., "interval": "step"}` as the `"lr_scheduler"` '
    '(an `"interval"` beside it is ignored)'
)
_TWICE = 1.6, 3.0
"""A scheduler at such a multiple of its declared pace is also stepped by hand. Other paces may be meant."""
_SLOW = 0.6
_MEANT = "if this is meant, accept it"


@dataclass
class SchedulerHistory:
    """What one scheduler has done so far. A position counts its steps."""

    first_step: int
    start: tuple[int, int]
    """The scheduler's position and the epoch when it was first seen."""
    points: list[tuple[int, float]]
    """The scheduler's last three positions, each with the rate."""
    only_rose: bool = True
    first_rate: float | None = None
    overridden: tuple[int, float, int] | None = None
    """The position, the rate and the step since which other code has held the rate at one value."""
    spent: int | None = None
    """The step since which the rate has been nearly 0."""
    had_a_metric: bool = False
    moves: list[tuple[int, int]] = field(default_factory=list)
    """The last three positions, each with the number of steps that the Trainer had been told to make by then."""

    def paces(self) -> list[float]:
        """Return how many positions it has moved for each declared step, between those."""
        return [
            (later - earlier) / (next_due - due) if next_due > due else math.inf
            for (due, earlier), (next_due, later) in pairwise(self.moves)
        ]


class LrSchedule(Check):
    """A scheduler never steps, drives another optimizer, is overridden, or does not fit the run.

    Under manual optimisation nobody calls its `step`. Or its optimizer has been replaced. Or other code keeps setting
    the rate back. Or it waits for an accuracy to stop falling, or on a metric that is always 0 or NaN.
    Or its length is in other units
    than its interval: the run then ends early in the warm-up, the rate
    is spent after a few steps, or a cosine swings up and down. Or it moves at twice its declared pace, or too slowly to
    get halfway.

    ```python
    class Faulty(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            samples = 16 * self.trainer.estimated_stepping_batches
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=samples)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]
    ```

    ```python
    class Fixed(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            steps = self.trainer.estimated_stepping_batches
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]
    ```

    Not reported: a warm-up that is written over a scheduler, and a recipe that `max_steps`, `limit_train_batches` or
    `assert_trains` cuts short. It sees the Trainer's schedulers and those that are attributes of the module. Under
    `watch` it sees those passed as `scheduler=`. The run's length is not known there, so a misfit is not found. A
    scheduler that never steps is found if it leaves the rate in its warm-up, even if it was not passed. A function that
    a scheduler holds is never called, so a warm-up that is too long may show only when the fit ends.
    """

    name = "lr_schedule"
    job = Job.CHANGE
    needs = frozenset({Fact.SCHEDULE})

    history_type = SchedulerHistory

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        schedule = record.schedule
        if schedule is None:
            return
        for number, scheduler in enumerate(schedule.schedulers):
            unseen = SchedulerHistory(
                first_step=record.step,
                start=(scheduler.position, schedule.epoch or 0),
                points=[(scheduler.position, scheduler.rate)],
            )
            seen = self.memory.history.setdefault(f"{number} {scheduler.name}", unseen)
            _update(seen, scheduler, record.step)
            _note_the_move(seen, scheduler, record.step, schedule.epoch)
            found = (
                _drives_another(schedule, scheduler, seen)
                or _never_stepped(record, scheduler, seen)
                or _overridden(record, scheduler, seen)
                or _misled_by_its_metric(scheduler, seen)
                or _at_another_pace(schedule, scheduler, seen)
                or _misfit(record, scheduler, seen)
            )
            if found:
                yield replace(found, symptom=f"{scheduler.name} {found.symptom}")

    def rules_out(self, record: StepRecord, kind: str) -> bool:
        return record.schedule is not None and not record.final


def _update(seen: SchedulerHistory, scheduler: SchedulerState, step: int) -> None:
    last_position, last_rate = seen.points[-1]
    seen.only_rose = seen.only_rose and scheduler.rate >= last_rate
    if seen.first_rate is None:
        seen.first_rate = scheduler.rate
    if last_position != scheduler.position:
        seen.points = [*seen.points[-2:], (scheduler.position, scheduler.rate)]
    seen.had_a_metric |= 0 < abs(scheduler.best or 0) < math.inf
    differs = abs(scheduler.rate - scheduler.own_rate) > _SAME_RATE * scheduler.rate
    if not differs or scheduler.own_rate == scheduler.base_rate:
        seen.overridden = None
    elif seen.overridden is None or seen.overridden[1] != scheduler.rate:
        seen.overridden = scheduler.position, scheduler.rate, step
    if 0 < scheduler.rate < _SPENT * scheduler.base_rate and not seen.only_rose:
        seen.spent = step if seen.spent is None else seen.spent
    elif scheduler.rate:
        seen.spent = None


def _note_the_move(seen: SchedulerHistory, scheduler: SchedulerState, step: int, epoch: int | None) -> None:
    due = {"step": step, "epoch": epoch}.get(scheduler.interval)
    if due is not None and not (seen.moves and seen.moves[-1][1] == scheduler.position):
        seen.moves = [*seen.moves[-2:], (int(due // scheduler.frequency), scheduler.position)]


def _at_another_pace(schedule: Schedule, scheduler: SchedulerState, seen: SchedulerHistory) -> Suspicion | None:
    """Both of the last two moves must show the pace, as a scheduler may be held during a warm-up."""
    paces, planned, length = seen.paces(), _planned(schedule, scheduler), scheduler.length
    if len(paces) < 2:
        return None
    reached = None if planned is None else planned * max(paces)
    fits = length is not None and reached is not None and abs(reached - length) <= length / 4
    if not fits and all(_TWICE[0] <= pace <= _TWICE[1] for pace in paces):
        text = f"it moves by {paces[-1]:.2g} in each {scheduler.interval}, so it is stepped by hand as well"
        advice = "remove your own call of its `step`: the Trainer already steps it"
        return proven("runs ahead of its schedule", Cause("twice", text, advice), since=seen.first_step)
    if length is not None and reached is not None and 0 < min(paces) <= max(paces) < _SLOW and reached < length / 2:
        text = f"it moves once in {1 / paces[-1]:.0f} {scheduler.interval}s, "
        text += f"so it will reach about {reached:,.0f} of its `{scheduler.length_name}` of {length:,}"
        advice = "call `scheduler.step()` without an epoch in `lr_scheduler_step`, or size it in epochs"
        return proven("falls behind its schedule", Cause("slow", text, advice), since=seen.first_step)
    return None


def _as_measured(scheduler: SchedulerState, seen: SchedulerHistory, step: int) -> SchedulerState:
    """Return the scheduler with the interval at which it has been seen to move, if that is not the declared one."""
    if all(_SLOW <= pace < _TWICE[0] for pace in seen.paces()):
        return scheduler
    moves_on_every_step = scheduler.position - seen.start[0] >= 0.9 * (step - seen.first_step)
    is_by_hand = scheduler.interval == "epoch" and moves_on_every_step
    return replace(scheduler, interval="step" if is_by_hand else "", frequency=1)


def _drives_another(schedule: Schedule, scheduler: SchedulerState, seen: SchedulerHistory) -> Suspicion | None:
    if scheduler.is_duplicate:
        text = "two schedulers of this kind were built for the same optimizer, and another optimizer has none"
        return proven("drives the wrong optimizer", Cause("duplicate", text, f"give each its own optimizer; {_MEANT}"))
    # In a plain loop, one that stands still may be left over from an earlier run.
    if not scheduler.drives_another or (schedule.epoch is None and len(seen.points) < 2):
        return None
    text = "it was built for an optimizer that has been replaced, and the new optimizer has no scheduler"
    advice = f"build the scheduler anew for the new optimizer; {_MEANT}"
    return proven("drives an optimizer that is not in use", Cause("another", text, advice))


def _never_stepped(record: StepRecord, scheduler: SchedulerState, seen: SchedulerHistory) -> Suspicion | None:
    schedule = record.schedule
    assert schedule
    position, first_epoch = seen.start
    if scheduler.interval or len(seen.points) > 1 or position > 0:
        return None
    epochs = (schedule.epoch or 0) - first_epoch
    steps = record.step - seen.first_step
    sized_in_steps = scheduler.length is not None and scheduler.length > 2 * (schedule.epochs or math.inf)
    if schedule.epoch is None:  # the block may hold one epoch of a schedule in epochs, but not at so low a rate
        sized_in_steps = record.final and steps >= _REAL_RUN - 1 and scheduler.rate < scheduler.base_rate / 2
    if steps < SHORT_FIT or not (sized_in_steps or epochs >= (1 if record.final else _EPOCHS_UNSTEPPED)):
        return None
    rate = format_number(scheduler.rate)
    text = f"its `step` has not been called in {count(steps, 'step')}, so the learning rate stays at {rate}"
    if schedule.epoch is None:
        advice = f"call its `step()` after the optimizer's; {_MEANT}"
    elif record.automatic:
        advice = "return it from `configure_optimizers`, so that the Trainer steps it"
    else:
        advice = "call `self.lr_schedulers().step()`: under manual optimisation the Trainer does not"
    return proven("is never stepped", Cause("never_stepped", text, advice), since=seen.first_step)


def _overridden(record: StepRecord, scheduler: SchedulerState, seen: SchedulerHistory) -> Suspicion | None:
    """A warm-up that is written over a scheduler changes the rate as it goes. A rate that is held does not."""
    if not seen.overridden:
        return None
    position, _, since = seen.overridden
    if scheduler.position - position < 1 or record.step - since < SHORT_FIT:
        return None
    own = format_number(scheduler.own_rate)
    held = format_number(scheduler.rate)
    text = f"it has set the learning rate to {own}, and other code overwrites that with {held} before each update"
    advice = "stop writing to `param_groups` once your warm-up is over, or remove the scheduler"
    return proven("is overridden", Cause("overridden", text, advice), since=since)


def _misled_by_its_metric(scheduler: SchedulerState, seen: SchedulerHistory) -> Suspicion | None:
    """Only a metric's name says which way is better, so this waits until the scheduler has cut the rate."""
    if not scheduler.rate < (seen.first_rate or 0):
        return None
    # A plateau scheduler keeps only the best value of its metric, which then is a placeholder or was never set.
    if scheduler.best is not None and not seen.had_a_metric:
        text = f"it has cut the learning rate to {format_number(scheduler.rate)} for a plateau, "
        text += f"but the best value that its metric has ever had is {format_number(scheduler.best)}"
        advice = "check the value that is passed to its `step`"
        return proven("never gets a real metric", Cause("no_metric", text, advice))
    words = {word.lower() for word in _WORD.findall(scheduler.monitor)}
    if words & _LOWER_IS_BETTER:
        better = "min"
    elif words & _HIGHER_IS_BETTER:
        better = "max"
    else:
        return None
    if better == scheduler.mode or words & {"neg", "negative"}:
        return None
    direction = "fall" if better == "min" else "rise"
    symptom = f'has `mode="{scheduler.mode}"`, but {scheduler.monitor} should {direction}'
    text = "it cuts the learning rate while the model improves"
    return proven(symptom, Cause("direction", text, f'pass `mode="{better}"`; {_MEANT}'))


def _misfit(record: StepRecord, declared: SchedulerState, seen: SchedulerHistory) -> Suspicion | None:
    schedule, scheduler = record.schedule, _as_measured(declared, seen, record.step)
    assert schedule
    from_the_start = (
        _too_short(schedule, scheduler)
        or _too_long(schedule, scheduler, age=record.step - seen.first_step)
        or _ends_in_warm_up(schedule, scheduler, seen, record.final)
    )
    cause = from_the_start or _spent_early(schedule, scheduler, seen, record.step)
    if cause is None:
        return None
    if scheduler.interval != declared.interval:
        cause = replace(cause, help="it is also stepped by hand: remove that call, or size it for both")
    return proven(_MISFIT, cause, since=seen.first_step if from_the_start else seen.spent)


def _too_short(schedule: Schedule, scheduler: SchedulerState) -> Cause | None:
    length = scheduler.length
    planned = _planned(schedule, scheduler)
    if length is None or planned is None or schedule.steps is None:
        return None
    sized = f"its `{scheduler.length_name}` is {length:,}"
    if scheduler.interval == "step" and length <= (schedule.epochs or 0) and scheduler.position > 2 * length:
        text = f"{sized}, which counts epochs, and it is stepped on every step, so the rate swings up and down"
        return Cause("too_short", text, 'set `"interval": "epoch"`, or size it in steps')
    if scheduler.interval == "epoch" and length < scheduler.position <= planned - length / 2:
        text = f"{sized}, which is shorter than the run's {planned:,} epochs, so the rate falls and then climbs again"
        return Cause("too_short", text, f"set `{scheduler.length_name}` to `max_epochs`; {_MEANT}")
    return None


def _too_long(schedule: Schedule, scheduler: SchedulerState, age: int) -> Cause | None:
    length = scheduler.length
    planned = _planned(schedule, scheduler)
    if length is None or planned is None or schedule.steps is None:
        return None
    is_trial = schedule.is_cut_short and length != schedule.limited_steps
    if length < _FAR_TOO_LONG * planned or is_trial or age < SHORT_FIT - 2:
        return None
    text = f"its `{scheduler.length_name}` is {length:,}, and the whole run steps it only {count(planned, 'time')}"
    steps_per_epoch = schedule.steps / (schedule.epochs or 1)
    if scheduler.interval == "epoch" and length >= steps_per_epoch:
        return Cause("too_long", f"{text}, once per epoch", _PER_STEP)
    if scheduler.interval == "step" and (scheduler.length_name == "total_steps" or planned >= _REAL_RUN):
        return Cause("too_long", text, f"size it with `self.trainer.estimated_stepping_batches`; {_MEANT}")
    return None


def _ends_in_warm_up(schedule: Schedule, scheduler: SchedulerState, seen: SchedulerHistory, ends: bool) -> Cause | None:
    planned = _planned(schedule, scheduler)
    is_trial = schedule.is_cut_short or (schedule.steps or 0) < _REAL_RUN
    if planned is None or is_trial or not _is_early_in_warm_up(scheduler, seen):
        return None
    slopes = _slopes(seen)
    is_linear = len(slopes) == 2 and math.isclose(*slopes, rel_tol=_SAME_RATE)
    if scheduler.interval == "epoch" and is_linear:
        needed = scheduler.position + (scheduler.base_rate - scheduler.rate) / slopes[-1]
        if needed > 2 * planned:
            warm_up = f"its warm-up would take {needed:,.0f} epochs"
            text = f"it is stepped once per epoch, so {warm_up}, and the run has {planned:,}"
            return Cause("too_long", text, f"{_PER_STEP}; {_MEANT}")
    if not ends or scheduler.position < planned - 1:
        return None
    rate = format_number(scheduler.rate)
    base_rate = format_number(scheduler.base_rate)
    text = f"the run has ended inside the warm-up, at a learning rate of {rate} of {base_rate}"
    advice = _PER_STEP if scheduler.interval == "epoch" else "shorten the warm-up, which counts optimizer steps"
    return Cause("too_long", text, f"{advice}; {_MEANT}")


def _is_early_in_warm_up(scheduler: SchedulerState, seen: SchedulerHistory) -> bool:
    """Say whether the rate has never fallen, still rises, and is below half of its base."""
    slopes = _slopes(seen)
    if not seen.only_rose or not slopes or min(slopes) <= 0:
        return False
    return scheduler.rate < scheduler.base_rate / 2


def _slopes(seen: SchedulerHistory) -> list[float]:
    """Return the change of the rate per step of the scheduler, between its latest positions."""
    slopes = []
    for (position, rate), (next_position, next_rate) in pairwise(seen.points):
        slopes.append((next_rate - rate) / (next_position - position))
    return slopes


def _spent_early(schedule: Schedule, scheduler: SchedulerState, seen: SchedulerHistory, step: int) -> Cause | None:
    since = seen.spent
    every_step = scheduler.interval == "step" or (not scheduler.interval and scheduler.position > step / 2)
    if since is None or not every_step or schedule.steps is None or schedule.is_cut_short:
        return None
    # A cycle passes through such a rate, and then climbs again.
    if since > _EARLY * schedule.steps or step - since < SHORT_FIT or scheduler.rate > seen.points[0][1]:
        return None
    fall = f"from {format_number(scheduler.base_rate)} to nearly 0"
    text = f"it is stepped on every step, and by step {since} of {schedule.steps:,} had cut the learning rate {fall}"
    remedy = 'set `"interval": "epoch"`' if scheduler.interval else "step it once per epoch"
    return Cause("spent", text, f"if its settings count epochs, {remedy}")


def _planned(schedule: Schedule, scheduler: SchedulerState) -> int | None:
    """How often the Trainer will step it in all."""
    times = {"step": schedule.steps, "epoch": schedule.epochs}.get(scheduler.interval)
    return None if times is None else max(1, times // scheduler.frequency)
