"""What the reports keep of a run over time, and of the runs before it."""

import json
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from net import Net
from support import Cut, Logging, MemoryLogger, NanAt, TwoOptimizers, fit, resumed, trainer_for

from lightning_gradwatch import GradWatch, GradWatchError, watch
from lightning_gradwatch.record.history import GRADIENT, Curve, ParamHistory


def report(path="out/report.json"):
    return json.loads(Path(path).read_text())


def means(points):
    return {point["step"]: point["mean"] for point in points}


class Scheduled(Logging):
    def on_before_optimizer_step(self, optimizer):
        grads = torch.cat([param.grad.flatten() for param in self.head.parameters()])
        self.head_rms = [*getattr(self, "head_rms", []), grads.square().mean().sqrt().item()]

    def configure_optimizers(self):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer := super().configure_optimizers(), 7, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_the_curves_are_those_of_the_run():
    fit(
        module := Scheduled(),
        GradWatch(report="out", log_every_n_steps=50),
        logger=(logger := MemoryLogger()),
        log_every_n_steps=1,
    )
    history, layers = report()["history"], report()["layers"]
    assert means(history["loss"]) == pytest.approx(logger.curve("loss"))
    assert means(history["lr"]["0_Adam"]) == pytest.approx({step: 0.01 * 0.5 ** (step // 7) for step in range(30)})
    assert layers["steps"] == [[step, step] for step in range(30)]
    assert layers["grad_rms"]["head"] == pytest.approx(module.head_rms, rel=0.01)
    assert layers["update_rms"]["head"][0] == pytest.approx(0.01, rel=0.01)  # Adam's first step is its rate


def test_a_curve_has_a_fixed_size_keeps_spikes_and_draws_no_false_dips():
    curve, noise = Curve(), np.random.default_rng(0).lognormal(size=100_355)
    for step, value in enumerate(noise):
        curve.add(step, 1e3 if step == 31_337 else 1e-3 if step > 100_351 else value)
    points = curve.points()
    assert len(points) <= 256
    assert (max(point.high for point in points), points[-1].last_step) == (1e3, 100_354)
    assert all(1.3 < point.mean < 4 for point in points if point.first_step > 1000)


def test_the_bins_of_the_parameters_stay_few_and_keep_their_means():
    history, slots = ParamHistory(), np.arange(3)
    for first in range(0, 100_000, 50):
        steps = range(first, first + 50)
        history.add(GRADIENT, steps, slots, np.outer(steps, slots) / 1e4)
    levels, counts, _ = history.in_order(3)
    assert len(history.spans()) <= 64
    assert counts[GRADIENT].sum(0).tolist() == [100_000] * 3
    assert levels[GRADIENT] == pytest.approx(np.outer(np.mean(history.spans(), 1), slots) / 1e4, rel=1e-3)


def test_history_survives_a_resume():
    resumed(Scheduled, GradWatch(report="out"), first=GradWatch(report="first"), steps=20)
    first, whole = report("first/report.json"), report()
    for key in ("grad_norm", "loss"):
        assert whole["history"][key][:20] == first["history"][key]
        assert list(means(whole["history"][key])) == list(range(40))
    assert whole["layers"]["grad_rms"]["head"][:20] == pytest.approx(first["layers"]["grad_rms"]["head"], rel=0.02)


def test_a_checkpoint_between_two_logging_steps_has_the_latest_norms():
    fit(Net(), None, ModelCheckpoint(".", "middle", every_n_train_steps=13), steps=20, enable_checkpointing=True)
    trainer_for(GradWatch(report="out"), max_steps=20).fit(Net(), ckpt_path="middle.ckpt")
    assert list(means(report()["history"]["grad_norm"]))[:18] == list(range(18))


def test_a_strict_stop_keeps_the_loss_up_to_its_step():
    with pytest.raises(GradWatchError):
        fit(NanAt(13), GradWatch(report="out", strict=True))
    assert (report()["history"]["loss"][-1]["step"], report()["interrupted"]) == (12, False)


def test_a_second_fit_moves_the_first_one_s_reports_aside():
    logger = CSVLogger(".")
    for module, steps in ((Cut(), 3), (Net(), 4), (Net(), 5)):
        fit(module, logger=logger, steps=steps)
    folder = Path(logger.log_dir, "gradwatch")
    assert {path.name: report(path)["step"] for path in folder.glob("*.json")} == {
        "report.1.json": 2,
        "report.2.json": 3,
        "report.json": 4,
    }
    assert ["1 error" in (folder / f"report{number}.html").read_text() for number in (".1", ".2", "")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "a plain loop", "an error"])
def test_ctrl_c_is_an_interruption_and_no_failure(how, capsys):
    class Stopped(Net):
        def forward(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            if self.calls == 9 and how == "an error":
                raise ZeroDivisionError
            if self.calls == 9:
                signal.raise_signal(signal.SIGTERM if how == "SIGTERM" else signal.SIGINT)
            return super().forward(x)

    module, handler = Stopped(), signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt, SystemExit, ZeroDivisionError):
        if how == "a plain loop":
            with watch(module, optimizer := module.configure_optimizers(), report="out"):
                for batch in module.train_dataloader():
                    optimizer.zero_grad()
                    module.training_step(batch).backward()
                    optimizer.step()
        else:
            fit(module, GradWatch(report="out"))
    signal.signal(signal.SIGINT, handler)  # Lightning leaves it ignored
    texts = capsys.readouterr().err, Path("out/report.html").read_text()
    assert ["was interrupted" in text for text in texts] == [how != "an error"] * 2
    assert (report()["outcome"], report()["interrupted"]) == ("failed", how != "an error")


def test_each_of_several_optimizers_has_its_norm():
    class Noting(TwoOptimizers):
        def on_before_optimizer_step(self, optimizer):
            grads = [param.grad.flatten() for param in optimizer.param_groups[0]["params"]]
            norms.append(torch.cat(grads).norm().item())

    norms, keys = [], [f"gradwatch/optimizers/grad_norm/{number}_Adam" for number in range(2)]
    fit(Noting(), GradWatch(report="out"), logger=(logger := MemoryLogger()), log_every_n_steps=10)
    for number, key in enumerate(keys):
        assert logger.curve(key) == pytest.approx({step: norms[2 * step + number] for step in (0, 9, 19, 29)})
        assert list(means(report()["history"]["optimizer_grad_norm"][f"{number}_Adam"]).values()) == pytest.approx(
            norms[number::2]
        )
    fit(Net(), GradWatch(report=False), logger=(logger := MemoryLogger()), steps=2)
    assert not any("optimizers" in key for key in logger.keys())  # noqa: SIM118


def test_reading_the_history_in_mid_run_does_not_change_what_the_checks_see():
    def levels(*, reads):
        class Reader(Callback):
            def on_train_batch_end(self, trainer, *args):
                if reads:
                    assert callback.history
                self.params = callback._session.watcher.live.params

        torch.manual_seed(0)
        fit(Net(), callback := GradWatch(), reader := Reader(), steps=40)
        return np.array([reader.params.log10_rms, reader.params.best, reader.params.first])

    assert levels(reads=True) == pytest.approx(levels(reads=False))
