"""Nothing ordinary makes the watcher miss a fault that it would otherwise report."""

import contextlib
import json
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from net import Net
from support import Cut, Manual, MemoryLogger, faults, fit, only_fault
from torch import nn

from lightning_gradwatch import GradWatch, watch
from lightning_gradwatch.checks import no_grad
from lightning_gradwatch.trace.recorder import Recorder


def test_an_array_and_a_number_exported_on_one_line():
    class Exporting(Cut):
        def training_step(self, batch):
            loss = F.mse_loss(out := self(batch[0]), batch[1])
            self.last = (out.detach().numpy(), loss.item())
            return 0.5 * loss

    assert "detach" in only_fault(fit(Exporting())).location.source


@pytest.mark.breaks_the_watcher
def test_a_check_that_cannot_read_a_trace_reports_without_the_line(monkeypatch):
    monkeypatch.setattr(no_grad, "explainer", lambda trace: 1 / 0)
    assert [finding.check for finding in faults(fit(Cut()))] == ["internal_error", "no_grad"]


@pytest.mark.breaks_the_watcher
def test_one_failure_of_the_tracer_costs_one_trace(monkeypatch):
    after = Recorder.after

    def fail_once(*args):
        Recorder.after = after
        raise ZeroDivisionError

    monkeypatch.setattr(Recorder, "after", fail_once)
    assert "detach" in faults(fit(Cut()))[1].location.source


class Flaky(torch.optim.SGD):
    calls, fails_at = 0, 5

    def step(self, closure=None):
        self.calls += 1
        if self.calls == self.fails_at:
            raise MemoryError
        return super().step(closure)


@pytest.mark.parametrize("fails_at", [1, 2, 5])
@pytest.mark.parametrize("retry", [False, True])
def test_an_exception_caught_around_the_step_of_a_plain_loop(fails_at, retry):
    model = Net()
    optimizer = Flaky(model.parameters(), lr=0.01)
    optimizer.fails_at = fails_at
    with watch(model, optimizer) as watched:
        for step, (x, y) in enumerate(model.train_dataloader()):
            optimizer.zero_grad()
            hidden = model.encoder(x)
            F.mse_loss(model.head(hidden.detach() if step > 20 else hidden), y).backward()
            try:
                optimizer.step()
            except MemoryError:
                if retry:
                    optimizer.step()
    assert "detach" in only_fault(watched).location.source


def test_an_exception_caught_around_a_manual_step():
    class Catching(Manual):
        def forward(self, x):
            return self.head(self.encoder(x).detach() if self.global_step > 10 else self.encoder(x))

        def training_step(self, batch):
            with contextlib.suppress(MemoryError):
                super().training_step(batch)

        def configure_optimizers(self):
            return Flaky(self.parameters(), lr=0.01)

    assert "detach" in only_fault(fit(Catching())).location.source


def test_a_cut_gets_its_line_after_the_traces_were_used_up():
    model = Net()
    model.heads = nn.ModuleList(nn.Linear(8, 1, bias=False) for _ in range(70))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with watch(model, optimizer, verbose=False) as watched:
        for step in range(460):
            optimizer.zero_grad()
            hidden = model.encoder(x := torch.randn(4, 8))
            loss = model.head(hidden.detach() if step >= 220 else hidden).square().mean()
            retiring = model.heads[step // 3 :]
            (loss + sum((head(x) - 1).square().mean() for head in retiring)).backward()
            optimizer.step()
    assert "detach" in only_fault(watched).location.source


def test_a_second_fault_is_not_merged_into_a_resolved_one(capsys):
    class Twice(Net):
        def __init__(self):
            super().__init__()
            self.other = nn.Linear(8, 32)

        def forward(self, x):
            first, second = (
                layer(x).detach() if self.global_step in steps else layer(x)
                for layer, steps in ((self.encoder, range(8)), (self.other, range(20, 99)))
            )
            return self.head(first + second)

    found = [(finding.params[0], finding.resolved_at) for finding in faults(fit(Twice()))]
    assert found == [("encoder.weight", 8), ("other.weight", None)]
    assert capsys.readouterr().err.count("cause:") == 2


def test_a_second_unregistered_tensor_is_named():
    class Growing(Net):
        def __init__(self):
            super().__init__()
            self.first, self.second = [nn.Linear(8, 8)], [nn.Linear(8, 8)]

        def forward(self, x):
            return super().forward(self.first[0](self.second[0](x) if self.current_epoch else x))

    names = only_fault(fit(Growing(), steps=5, max_epochs=3)).params
    assert {name.partition("[")[0] for name in names} == {"first", "second"}


class Unreliable(MemoryLogger):
    def __init__(self, down):
        super().__init__()
        self.down, self.calls = down, 0

    def log_metrics(self, metrics, step=None):
        self.calls += 1
        if self.down(self.calls):
            raise ConnectionError("briefly down")
        super().log_metrics(metrics, step)


def test_a_logger_that_fails_for_a_while_gets_every_row():
    flaky, sound = Unreliable(lambda call: 2 <= call <= 4), MemoryLogger()
    with pytest.warns(UserWarning, match="briefly down"):
        fit(Net(), GradWatch(report=False), logger=[flaky, sound], log_every_n_steps=2)
    assert flaky.rows == sound.rows


def test_a_logger_that_stays_down_is_asked_ever_less_often():
    logger = Unreliable(lambda call: True)
    with pytest.warns(UserWarning, match="briefly down"):
        fit(Net(), GradWatch(report=False), logger=logger, log_every_n_steps=1, steps=40, max_epochs=2)
    assert 5 <= logger.calls <= 12


def test_a_failing_output_does_not_end_a_run_in_which_warnings_are_errors(capsys):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "GradWatch")
        assert only_fault(fit(Cut(), GradWatch(report=False), logger=Unreliable(lambda call: call == 1)))
    assert "briefly down" in capsys.readouterr().err


@pytest.mark.parametrize("free_from", [8, 29])
def test_the_report_is_written_once_it_can_be(free_from):
    class Freeing(Cut):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == free_from:
                Path("blocked").unlink()
            self.written_in_time = Path("blocked/report.json").exists()

    Path("blocked").touch()
    with pytest.warns(UserWarning, match="cannot write"):
        fit(module := Freeing(), GradWatch(report="blocked", log_every_n_steps=2))
    assert module.written_in_time == (free_from == 8)
    report = json.loads(Path("blocked/report.json").read_text())
    assert (report["outcome"], report["findings"][0]["check"]) == ("finished", "no_grad")
    assert Path("blocked/report.html").exists()


def test_a_logger_without_a_folder_gets_its_report_beside_the_checkpoints():
    fit(Cut(), logger=MemoryLogger(), default_root_dir="root")
    assert Path("root/memory/version_0/gradwatch/report.json").exists()
