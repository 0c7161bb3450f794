"""Names and computes the numbers that are logged."""

from __future__ import annotations

import math

import numpy as np
import torch
from torchmetrics import MaxMetric, MeanMetric, MinMetric

from ..naming import MAX_LAYERS, layer_groups
from ..options.schema import Detail
from ..record.params import Params
from ..record.stats import StatsTable, combine, derive

STATS = ("grad_norm", "grad_rms", "grad_mean", "grad_max_abs", "grad_zero_fraction", "weight_norm", "update_ratio")
EPOCH_KEYS = tuple(
    f"gradwatch/epoch/{name}" for name in ("grad_norm_mean", "grad_norm_min", "grad_norm_max", "nonfinite_steps")
)


def optimizer_key(label: str) -> str:
    return f"gradwatch/optimizers/grad_norm/{label}"


def is_summary(key: str) -> bool:
    return not key.startswith(("gradwatch/layers/", "gradwatch/params/"))


class Statistics:
    """The totals, and the figures of each group of layers or each parameter."""

    def __init__(self, detail: Detail, table: Params) -> None:
        self._detail = detail
        self._table = table
        self._keys: list[list[str]] = []
        self._members = self._groups = np.zeros(0, np.int64)
        self._version = -1
        self._measured: bytes | None = None
        self._chosen = self._members, self._groups, self._groups

    def keys(self) -> list[str]:
        self._arrange()
        return [key for keys in self._keys for key in keys]

    def values(self, figures: StatsTable) -> dict[str, float]:
        self._arrange()
        if (measured := figures.measured.tobytes()) != self._measured:
            chosen = np.pad(figures.measured, (0, len(self._table) - len(figures.measured)))[self._members]
            self._measured, self._chosen = (
                measured,
                (self._members[chosen], *np.unique(self._groups[chosen], return_index=True)),
            )
        members, groups, starts = self._chosen
        if not len(members):
            return {}
        rows = derive(combine(figures.sums[members], starts)).tolist()
        values: dict[str, float] = {}
        for group, row in zip(groups.tolist(), rows, strict=True):
            # An update ratio of NaN was not measured, or belongs to a weight of zero.
            values.update(zip(self._keys[group], row[:-1] if math.isnan(row[-1]) else row, strict=False))
        return values

    def _arrange(self) -> None:
        table = self._table
        if self._version == table.version:
            return
        self._version = table.version
        self._measured = None
        slots = np.flatnonzero(~table.is_buffer).tolist()
        names = [table.names[slot] for slot in slots]
        groups = {"gradwatch/{}": slots}
        if self._detail != "total":
            layers = layer_groups(names, MAX_LAYERS)
            groups.update(
                {"gradwatch/layers/{}/" + name: [slots[at] for at in layer] for name, layer in layers.items()}
            )
        if self._detail == "parameter":
            groups.update({"gradwatch/params/{}/" + name: [slot] for name, slot in zip(names, slots, strict=True)})
        self._keys = [[template.replace("{}", stat, 1) for stat in STATS] for template in groups]
        self._members = np.array([slot for members in groups.values() for slot in members], np.int64)
        self._groups = np.repeat(np.arange(len(groups)), [len(members) for members in groups.values()])


class EpochSummary:
    """Summarises the total gradient norm of every checked step. Ranks hold the same values, so nothing is synced."""

    def __init__(self) -> None:
        kinds = (MeanMetric, MinMetric, MaxMetric)
        with torch.device("cpu"):
            self._metrics = [
                kind(nan_strategy="ignore", sync_on_compute=False).set_dtype(torch.float64) for kind in kinds
            ]
        self._waiting: list[float] = []
        self._finite = self._nonfinite = 0

    def add(self, norms: list[float]) -> None:
        self._waiting += norms
        if len(self._waiting) >= 4096:
            self._update()

    def conclude(self) -> dict[str, float]:
        self._update()
        values = [float(metric.compute()) if self._finite else math.nan for metric in self._metrics]
        summary = (
            dict(zip(EPOCH_KEYS, [*values, self._nonfinite], strict=True)) if self._finite + self._nonfinite else {}
        )
        for metric in self._metrics:
            metric.reset()
        self._finite = self._nonfinite = 0
        return summary

    def _update(self) -> None:
        finite = list(filter(math.isfinite, self._waiting))
        self._finite, self._nonfinite = self._finite + len(finite), self._nonfinite + len(self._waiting) - len(finite)
        self._waiting = []
        if finite:
            for metric in self._metrics:
                metric.update(torch.tensor(finite, dtype=torch.float64, device="cpu"))
