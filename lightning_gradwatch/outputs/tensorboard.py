"""Adds text, the picture, histograms and a layout to TensorBoard. Works with tensorboard and tensorboardX."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ..findings import Finding
from . import markdown
from .loggers import LoggerSink
from .status import Status


class TensorBoardSink(LoggerSink):
    """For `TensorBoardLogger`."""

    _laid_out = False

    def scalars(self, values: Mapping[str, float], status: Status) -> None:
        writer = self.logger.experiment
        if not self._laid_out:
            writer.add_custom_scalars(self._layout(status))
            self.findings([], status)
            self._laid_out = True
        nonfinite = {}
        for name, histogram in status.histograms.items():
            nonfinite[f"gradwatch/nonfinite/{name}"] = histogram.nonfinite
            if total := int(histogram.counts.sum()):
                edges, counts = histogram.edges.tolist(), histogram.counts.tolist()
                figures = edges[0], edges[-1], total, histogram.total, histogram.squares
                writer.add_histogram_raw(f"gradwatch/{name}", *figures, edges[1:], counts, status.step)
        super().scalars({**values, **nonfinite}, status)

    def findings(self, news: Sequence[Finding], status: Status) -> None:
        if status.checks:
            self.logger.experiment.add_text("gradwatch/findings", markdown.summary(status), status.step)
        self.logger.experiment.flush()

    def pictures(self, status: Status) -> None:
        if picture := status.flow_picture:
            self.logger.experiment.add_image("gradwatch/gradient_flow", picture.pixels, status.step, dataformats="HWC")

    def finish(self, status: Status) -> None:
        self.findings([], status)

    def _layout(self, status: Status) -> dict[str, dict[str, list[object]]]:
        charts = {}
        if status.checks:
            charts["1. Open errors and warnings"] = "(errors|warnings)$"
            charts["2. Parameters flagged by each check"] = "flags/.*"
        if status.all_keys():
            charts["3. Gradient norm"] = "grad_norm$"
            charts["4. Update / weight norm"] = "update_ratio$"
            if self.options.detail != "total":
                charts["5. Gradient RMS by layer"] = "layers/grad_rms/.*"
        prefix = ".*" + re.escape("gradwatch/")  # the logger may add a prefix of its own
        return {"GradWatch": {title: ["Multiline", [prefix + tags]] for title, tags in charts.items()}}
