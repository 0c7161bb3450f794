"""`report.html` in a browser, and the pictures in it."""

import base64
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from faulty_models import Between
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from net import Net, Validated
from PIL import Image
from support import NanAt, TwoOptimizers, faults, fit, stack

from lightning_gradwatch import GradWatch
from lightning_gradwatch.outputs import charts, curves, layer_picture

MARKUP = "<img src=x onerror=alert(1)></td>"
NONE, ZERO, NONFINITE, UNTRAINED = (0xD7, 0x19, 0x1C), (0xFF, 0x9F, 0x1C), (0xFF, 0x4F, 0xD8), (0xD9, 0xD9, 0xD9)


@pytest.fixture
def open_page(tmp_path):
    """Fails the test on a dialog, an error in the script, or a request to the network."""
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, trouble = browser.new_context(offline=True).new_page(), []
        page.on("dialog", lambda dialog: trouble.append(dialog.dismiss()))
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))

        def opened():
            page.goto((tmp_path / "out" / "report.html").as_uri())
            assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page

        yield opened
        browser.close()
    assert trouble == []


@pytest.fixture
def drawn(monkeypatch):
    """The latest layer map and its panels, and the charts, by their titles."""
    seen = {}

    def paint(layers, real=layer_picture.paint):
        seen.update({"rows": [row.label for row in layers.rows]}, **{p.title: p.levels for p in layers.panels})
        return real(layers)

    def charts(*args, real=curves.charts):
        seen.update({chart.panel.title: chart for chart in real(*args)})
        return real(*args)

    monkeypatch.setattr(layer_picture, "paint", paint)
    monkeypatch.setattr(curves, "charts", charts)
    return seen


def read_off(page, title, kind):
    """The steps and values of a chart's paths of one kind, as a reader would get them from the labels of its axes."""
    chart = page.get_by_role("img", name=f"{title} by step", exact=True)

    def scale(labels, coordinate):
        ticks = chart.locator(labels).all()
        values = [float(tick.text_content().replace(",", "")) for tick in ticks]
        return np.poly1d(np.polyfit([float(tick.get_attribute(coordinate)) for tick in ticks], values, 1))

    x, y = scale("text.step", "x"), scale("text.value", "y")
    paths = [re.findall(r"([\d.]+),([\d.]+)", path.get_attribute("d")) for path in chart.locator(f".{kind}").all()]
    return [{round(x(float(across))): y(float(down)) for across, down in path} for path in paths]


def legend(page, title):
    caption = page.locator("figcaption", has=page.get_by_text(title, exact=True))
    return [text.strip() for text in caption.locator(".key").all_inner_texts()]


def areas(model, *colours, **options):
    fit(model, GradWatch(report="out"), **options)
    png = base64.b64decode(re.search(r"base64,([^\"]+)", Path("out/report.html").read_text())[1])
    pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))
    return [(pixels == colour).all(-1).sum() for colour in colours]


def test_the_map_shows_none_zero_and_nonfinite_in_their_own_colours():
    class Everything(Between):
        def __init__(self):
            super().__init__()
            self.spare = torch.nn.Linear(2, 2)

        def change(self, h):
            return h.sign() * (torch.nan if self.global_step > 25 else 1)

    assert min(areas(Everything(), NONE, ZERO, NONFINITE)) > 3000
    assert max(areas(stack(2), NONE, ZERO, NONFINITE)) < 1000  # the legend


def test_the_steps_after_a_nan_keep_their_width(drawn):
    fit(NanAt(10), GradWatch(report="out"))
    assert np.isnan(drawn["Gradient RMS"]).tolist() == [[False] * 10 + [True] * 20] * 2


def test_optimizers_that_take_turns_leave_no_stripes(drawn):
    class TakingTurns(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers()[: 1 if batch_idx % 3 else 2]:
                optimizer.step()

    assert max(areas(TakingTurns(), NONE, ZERO, UNTRAINED)) < 1000
    assert [line.label for line in drawn["Gradient norm"].lines] == ["0: Adam", "1: Adam"]


def test_a_healthy_run(open_page):
    module = stack(4)
    module.blocks[:3].requires_grad_(False)
    fit(module, GradWatch(report="out", ignore=f"no_grad:{MARKUP}"))
    page = open_page()
    assert page.inner_text("h1") == "GradWatch: no faults found in 30 steps"
    assert page.locator("#trained dt, #trained code").all_inner_texts() == [
        *(" trained", "encoder, head and blocks.3"),
        *(" frozen", "blocks.0 to blocks.2"),
    ]
    assert "Adam, lr 0.01" in page.inner_text("#setup")
    assert MARKUP in page.inner_text("#options")
    for title in ("Loss", "Gradient norm", "Learning rate"):
        assert [list(line) for line in read_off(page, title, "mean")] == [list(range(30))]
    assert list(read_off(page, "Learning rate", "mean")[0].values()) == pytest.approx([0.01] * 30, rel=0.01)


def test_validation_the_kept_checkpoint_and_the_clip_value_are_drawn(open_page, drawn):
    class Scored(Validated):
        def validation_step(self, batch):
            self.log_dict({"val_loss": self.training_step(batch), "score": -abs(self.current_epoch - 1.0)})

    options = {"steps": 10, "max_epochs": 3, "gradient_clip_val": 2, "enable_checkpointing": True}
    fit(Scored(), GradWatch(report="out"), ModelCheckpoint(monitor="score", mode="max"), **options)
    page = open_page()
    assert legend(page, "Loss") == ["training", "validation", "kept checkpoint, step 19"]
    assert read_off(page, "score", "mean") == [pytest.approx({9: -1, 19: 0, 29: -1}, abs=0.01)]
    assert [list(line) for line in read_off(page, "score", "kept")] == [[19]]
    assert legend(page, "Gradient norm") == ["clip at 2"]
    assert list(read_off(page, "Gradient norm", "clip")[0].values()) == pytest.approx([2], abs=0.02)
    assert -3 < drawn["Update / weight"].mean() < -1


def test_a_dead_run(open_page):
    class Dying(Between):
        def change(self, h):
            return (h - 100).relu() if self.global_step >= 12 else h

    watch = fit(Dying(), GradWatch(report="out", patience=10))
    page = open_page()
    assert "since step 12" in page.locator("article.error").inner_text()
    assert faults(watch)[0].step > 12
    assert "trained, but flagged" in page.inner_text("#trained")
    assert page.inner_text("#onsets").strip() == "from step 12: zero_grad"
    for title in ("Loss", "Gradient norm", "Learning rate"):
        assert [list(line) for line in read_off(page, title, "onset")] == [[12]]


def test_one_odd_block_of_200_stays_visible(open_page, drawn):
    module = stack(200)
    module.blocks[20].requires_grad_(False)
    for param in module.blocks[137].parameters():
        param.register_hook(lambda grad: grad / 100 if module.global_step >= 10 else grad)
    assert faults(fit(module, GradWatch(report="out"), steps=20)) == []
    assert open_page().inner_text("#shown") == "404 of 404"
    rows, cells = drawn["rows"], drawn["Gradient RMS"]
    odd = rows.index("blocks.137")
    assert len(rows) <= 34
    assert (cells[odd - 1] - cells[odd]).round().tolist() == [0] * 10 + [2] * 10
    assert "blocks.20" not in rows


def test_the_table_sorts_filters_and_keeps_names_as_text(open_page):
    module = stack(10)
    module.add_module(MARKUP, torch.nn.Linear(1, 1))
    watch = fit(module, GradWatch(report="out"))
    page = open_page()

    def column(number):
        return page.locator(f"#parameters tbody tr:visible td:nth-child({number})").all_inner_texts()

    assert page.inner_text("h1") == "GradWatch: 1 error in 30 steps"
    assert faults(watch)[0].message in page.locator("h3").first.inner_text()
    assert column(1)[0] == f"{MARKUP}.weight"
    assert MARKUP in page.inner_text("#trained")
    for descending in (False, True):
        page.get_by_role("button", name="rms").click()
        assert list(map(float, column(6))) == sorted(map(float, column(6)), reverse=descending)
    page.fill("#filter", "blocks.3")
    assert sorted(column(1)) == ["blocks.3.bias", "blocks.3.weight"]


@pytest.mark.parametrize("factor", [0.0, -1.0, 1e30, float("nan")])
def test_any_loss_can_be_drawn(factor, recwarn):
    class Scaled(Net):
        def training_step(self, batch):
            return super().training_step(batch) * factor

    fit(Scaled(), GradWatch(report="out"), steps=4)
    page = Path("out/report.html").read_text()
    assert (page.count("<img"), page.count("<figure")) == (1, 4)
    assert not re.search(r'="[^"]*\b(nan|inf)\b', page.partition('id="charts"')[2])
    assert not any("cannot write" in str(warning.message) for warning in recwarn)


@given(st.floats(allow_nan=False), st.floats(allow_nan=False), st.booleans())
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], derandomize=True, max_examples=300)
def test_an_axis_holds_any_range_and_tells_its_ticks_apart(first, second, from_zero):
    lowest, highest = sorted([first, second])
    axis = charts.value_axis(lowest, highest, from_zero=from_zero, logarithmic_above=20)
    assert charts.TOP <= axis(highest) <= axis(lowest) <= charts.BOTTOM
    labels = [label for _, label in axis.ticks()]
    assert 1 <= len(set(labels)) == len(labels) <= 8


def test_the_title_of_a_chart_stays_text(open_page):
    class Scored(Validated):
        def validation_step(self, batch):
            self.log_dict({"val_loss": self.training_step(batch), MARKUP: 1.0})

    fit(Scored(), GradWatch(report="out"), steps=4)
    assert MARKUP in open_page().locator("figcaption b").all_inner_texts()
