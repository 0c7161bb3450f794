from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from ..measure.strays import Stray
from ..record import StepRecord
from ..suspicion import Cause, Need, Standing, Suspicion
from .base import NO_SLOTS, Check

_SYMPTOM = "{subject} {is|are} missing from `parameters()`"
_HELD = Cause(
    "held",
    "a plain attribute or container holds {it|them}, so the optimizer and the checkpoint never see {it|them}",
    "use `nn.Parameter`, `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`",
)
_COPIED = Cause(
    "copied",
    "the attribute holds the result of an operation on a parameter, such as `.to()` or `.float()`, not the parameter",
    "convert first and wrap last, as in `nn.Parameter(tensor.float())`",
)
_UNSAVED = Cause("unsaved", "an optimizer trains {it|them}, but checkpoints leave {it|them} out", _HELD.help)
_FIXED = Cause(
    "fixed", "{it is|they are} in eval mode, yet {collects|collect} gradients", "call `requires_grad_(False)`"
)


class Unregistered(Check):
    """A tensor is meant to learn, but `parameters()` does not list it.

    It collects gradients that no optimizer uses, and checkpoints leave it out. The usual causes are modules in a
    plain list or dict, a parameter that was converted after it was wrapped, and a layer that is built in `forward`.

    ```python
    class Faulty(Net):
        def __init__(self):
            super().__init__()
            self.blocks = [nn.Linear(32, 32)]

        def forward(self, x):
            return self.head(self.blocks[0](self.encoder(x)))
    ```

    ```python
    class Mended(Net):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Linear(32, 32)])

        def forward(self, x):
            return self.head(self.blocks[0](self.encoder(x)))
    ```

    Not reported: frozen modules, and tensors whose gradient your code takes or whose values it updates. A hidden
    module in eval mode, or one that an optimizer does train, is a note. Without a trace,
    only tensors that are an `nn.Parameter` are reported.
    """

    name = "unregistered"
    rests_on_traces = True

    def __init__(self, patience: int) -> None:
        super().__init__(patience)
        self._strays: list[Stray] = []
        self._fresh: Counter[object] = Counter()
        self._second_looks = 0

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        if record.strays is not None:
            self._strays = [stray for stray in record.strays if not stray.handled or stray.optimized]
            if record.trace is None:  # only a trace shows that the gradient of an input is being taken
                self._strays = [stray for stray in self._strays if stray.is_parameter]
            self._fresh.update({stray.born_at for stray in self._strays if _is_fresh(stray)})
        elif not record.final:
            return
        groups: defaultdict[tuple[Standing, Cause], list[str]] = defaultdict(list)
        doubtful = False
        for stray in self._strays:
            if _is_fresh(stray) and self._fresh[stray.born_at] >= 2:
                text = "the layer is built anew on every step, so it never keeps what it learns"
                cause = Cause("rebuilt", text, "build it once, in `__init__`", stray.born_at)
                groups[Standing.PROVEN, cause] += [stray.path] * bool(stray.path)
            elif stray.path and (stray.seen_before or (record.final and stray.is_parameter)):
                if stray.optimized or (stray.in_eval_mode and not stray.changed):
                    groups[Standing.HARMLESS, _UNSAVED if stray.optimized else _FIXED].append(stray.path)
                elif not stray.changed:
                    groups[Standing.PROVEN, _COPIED if stray.through_copy else _HELD].append(stray.path)
            else:
                doubtful |= not stray.seen_before and not stray.optimized and (stray.is_parameter or bool(stray.path))
        for (standing, cause), names in groups.items():
            symptom = _SYMPTOM if names else "parameters that are made during the step are missing from `parameters()`"
            yield Suspicion(NO_SLOTS, standing, symptom, cause, names=tuple(names))
        if doubtful and self._second_looks < 4:
            self._second_looks += 1
            yield Suspicion(NO_SLOTS, Standing.PENDING, need=Need.TRACE)


def _is_fresh(stray: Stray) -> bool:
    made_in_step = stray.born_at.location is not None or not stray.path
    return stray.is_parameter and made_in_step and not (stray.seen_before or stray.optimized or stray.in_eval_mode)
