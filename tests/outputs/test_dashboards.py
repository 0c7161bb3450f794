"""Reads back what real TensorBoard and MLflow loggers have stored."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from net import Net
from support import Cut, NanAt, fit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from lightning_gradwatch import GradWatch, GradWatchError
from lightning_gradwatch.measure.histograms import histograms

ODD_NAME = "__init__ *a* <b>[0]``` $x_$"


def oddly_named():
    module = Cut()
    module.add_module(ODD_NAME, torch.nn.Linear(1, 1))
    return module


def events(logger):
    return EventAccumulator(logger.log_dir, size_guidance={"tensors": 0, "histograms": 0, "images": 0}).Reload()


def last_text(stored):
    return stored.Tensors("gradwatch/findings/text_summary")[-1].tensor_proto.string_val[0].decode()


@pytest.mark.parametrize("package", ["tensorboard", "tensorboardX"])
def test_tensorboard(package):
    logger = TensorBoardLogger(".")
    if package == "tensorboardX":
        import tensorboardX

        logger._experiment = tensorboardX.SummaryWriter(logger.log_dir)
    fit(oddly_named(), GradWatch(histograms=True), logger=logger, log_every_n_steps=10)
    stored = events(logger)

    assert [(event.step, event.value) for event in stored.Scalars("gradwatch/flags/no_grad")][:3] == [
        (0, 0),
        (1, 2),
        (9, 2),
    ]
    page = markdown_to_safe_html(last_text(stored))
    assert "__init__ *a* &lt;b&gt;[0]``` $x_$ gets no gradient" in page
    assert "self.encoder(x).detach()" in page
    assert stored.Images("gradwatch/gradient_flow")[-1].width > 500
    assert stored.Histograms("gradwatch/gradients/head")[-1].histogram_value.num == 33
    headline = {tag for tag in stored.Tags()["scalars"] if tag.startswith("gradwatch/")}
    assert {tag for tag in headline if "flags" in tag} == {"gradwatch/flags/no_grad"}
    assert len(headline) == 15
    assert stored.Scalars("gradwatch_layers_grad_norm/head")[-1].value > 0


def test_a_loggers_prefix_and_its_own_log_metrics_are_honoured():
    class Doubling(TensorBoardLogger):
        def log_metrics(self, metrics, step=None):
            super().log_metrics({key: 2 * value for key, value in metrics.items()}, step)

    def norms(logger, tag="gradwatch/grad_norm"):
        torch.manual_seed(0)
        fit(Net(), logger=logger, log_every_n_steps=10)
        return np.array([event.value for event in events(logger).Scalars(tag)])

    plain = norms(TensorBoardLogger("."))
    assert len(plain) == 4
    assert norms(TensorBoardLogger(".", prefix="a"), "a-gradwatch/grad_norm") == pytest.approx(plain)
    assert norms(Doubling(".")) == pytest.approx(2 * plain)


def test_strict_mode_flushes_first_and_counts_nonfinite_values():
    logger = TensorBoardLogger(".")
    with pytest.raises(GradWatchError):
        fit(NanAt(9), GradWatch(strict=True, histograms=True), logger=logger, log_every_n_steps=10)
    stored = events(logger)
    assert "error[nonfinite_grad]" in last_text(stored)
    assert stored.Scalars("gradwatch_nonfinite_gradients/head")[-1].value == 33
    assert stored.Images("gradwatch/gradient_flow")[-1].step == 9
    assert Path(logger.log_dir, "gradwatch", "report.html").exists()


def test_histograms_agree_with_numpy():
    values = torch.randn(300_000).bfloat16()
    values[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    (histogram,) = histograms([[values, torch.zeros(5, 2).to_sparse()]])
    expected, _ = np.histogram([*values[3:].double().numpy(), *[0] * 10], histogram.edges)
    assert histogram.nonfinite == 3
    assert histogram.counts.tolist() == expected.tolist()


def test_a_name_in_the_heading_stays_text():
    class Idle(Net):
        def __init__(self):
            super().__init__()
            self.requires_grad_(False).add_module("__a__ <img src=x> [b](c) *d*", torch.nn.Linear(8, 1))

        def forward(self, x):
            return 0 * [*self.children()][-1](x)

    fit(Idle(), logger=(logger := TensorBoardLogger(".")), steps=10)
    heading = markdown_to_safe_html(last_text(events(logger))).partition("</h2>")[0]
    assert "__a__ &lt;img src=x&gt; [b](c) *d*" in html.escape(html.unescape(heading))
    assert re.findall("<(\\w+)", heading) == ["h2"]


def test_mlflow(tmp_path, monkeypatch, recwarn):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(tracking_uri=f"file:{tmp_path}/store")
    fit(oddly_named(), GradWatch(detail="parameter"), logger=logger)
    client, run = logger.experiment, logger.run_id

    assert not [
        warning for warning in recwarn if "GradWatch" in str(warning.message) or "special char" in str(warning.message)
    ]
    assert {p.step: p.value for p in client.get_metric_history(run, "gradwatch/errors")} == {0: 0, 1: 1, 29: 2}
    assert len([key for key in client.get_run(run).data.metrics if key.startswith("gradwatch/params/grad_norm/")]) == 6
    artifacts = {Path(item.path).name for item in client.list_artifacts(run, "gradwatch")}
    assert artifacts == {"findings.md", "report.json", "report.html"}
    fit(Cut(), logger=logger, steps=3)
    reports = (client.download_artifacts(run, f"gradwatch/report{number}.json", ".") for number in (".1", ""))
    assert [json.loads(Path(path).read_text())["step"] for path in reports] == [29, 2]
