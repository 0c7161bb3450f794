from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from ..core.record import StepRecord
from ..core.suspicion import Cause, Confidence, Need, Suspicion
from ..observe.collectors.unregistered import UnregisteredTensor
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
        self._unregistered: list[UnregisteredTensor] = []
        self._fresh: Counter[object] = Counter()
        self._second_looks = 0

    def inspect(self, record: StepRecord) -> Iterator[Suspicion]:
        if record.unregistered is not None:
            self._unregistered = [
                tensor_found
                for tensor_found in record.unregistered
                if not tensor_found.handled or tensor_found.optimized
            ]
            if record.trace is None:  # only a trace shows that the gradient of an input is being taken
                self._unregistered = [tensor_found for tensor_found in self._unregistered if tensor_found.is_parameter]
            self._fresh.update({tensor_found.born_at for tensor_found in self._unregistered if _is_fresh(tensor_found)})
        elif not record.final:
            return
        groups: defaultdict[tuple[Confidence, Cause], list[str]] = defaultdict(list)
        doubtful = False
        for tensor_found in self._unregistered:
            if _is_fresh(tensor_found) and self._fresh[tensor_found.born_at] >= 2:
                text = "the layer is built anew on every step, so it never keeps what it learns"
                cause = Cause("rebuilt", text, "build it once, in `__init__`", tensor_found.born_at)
                groups[Confidence.PROVEN, cause] += [tensor_found.path] * bool(tensor_found.path)
            elif tensor_found.path and (tensor_found.seen_before or (record.final and tensor_found.is_parameter)):
                if tensor_found.optimized or (tensor_found.in_eval_mode and not tensor_found.changed):
                    groups[Confidence.HARMLESS, _UNSAVED if tensor_found.optimized else _FIXED].append(
                        tensor_found.path
                    )
                elif not tensor_found.changed:
                    groups[Confidence.PROVEN, _COPIED if tensor_found.through_copy else _HELD].append(tensor_found.path)
            else:
                doubtful |= (
                    not tensor_found.seen_before
                    and not tensor_found.optimized
                    and (tensor_found.is_parameter or bool(tensor_found.path))
                )
        for (confidence, cause), names in groups.items():
            symptom = _SYMPTOM if names else "parameters that are made during the step are missing from `parameters()`"
            yield Suspicion(NO_SLOTS, confidence, symptom, cause, names=tuple(names))
        if doubtful and self._second_looks < 4:
            self._second_looks += 1
            yield Suspicion(NO_SLOTS, Confidence.PENDING, need=Need.TRACE)


def _is_fresh(tensor_found: UnregisteredTensor) -> bool:
    made_in_step = tensor_found.born_at.location is not None or not tensor_found.path
    return (
        tensor_found.is_parameter
        and made_in_step
        and not (tensor_found.seen_before or tensor_found.optimized or tensor_found.in_eval_mode)
    )
