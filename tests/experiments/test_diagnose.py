import json
import logging
import random
import re
import subprocess
import sys
import threading
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from net import Net
from support import Cut, TwoOptimizers, diagnosed, digest, run_script
from torch.utils.data import DataLoader, IterableDataset

from lightning_gradwatch import GradWatchError, diagnose

EXPERIMENTS = {"label_leak", "batch_mixing", "update_size", "wrong_gradient", "resume_mismatch"}


class Mixing(Net):
    def forward(self, x):
        return super().forward(4 * x / x.norm())


@pytest.mark.parametrize("as_function", [False, True])
def test_the_module_the_files_and_the_random_state_stay_as_they_were(as_function):
    module, generator = Net(), torch.Generator().manual_seed(0)
    loader = DataLoader(module.train_dataloader().dataset, 16, shuffle=True, generator=generator)

    def state():
        return digest(module), random.getstate(), np.random.get_state()[1].tolist(), generator.get_state().tolist()

    before, saver = state(), L.pytorch.callbacks.ModelCheckpoint("checkpoints")
    found, lines = diagnosed((lambda: module) if as_function else module, loader, trainer_options={"callbacks": saver})
    assert (found, lines.keys()) == ([], EXPERIMENTS)
    assert (state() == before, module.head.weight.grad, list(Path().iterdir())) == (True, None, [])
    assert torch.get_default_dtype() is torch.float32


def test_ignore_strict_and_report(capsys):
    findings = diagnose(Mixing(), strict=True, report="out", verbose=False)
    assert capsys.readouterr().err == ""
    assert "batch_mixing" in findings._repr_html_()
    report = json.loads(Path("out/report.json").read_text())
    assert (report["colour"], [one["check"] for one in report["findings"]]) == (
        "amber",
        ["batch_mixing", "not_observed"],
    )
    assert "label_leak: no prediction" in findings[-1].cause
    with pytest.raises(GradWatchError, match="batch_mixing"):
        diagnose(Mixing(), strict="warning")
    assert diagnosed(Mixing(), ignore=findings[0].accept, strict=["label_leak", "batch_mixing"])[0] == []
    assert diagnosed(Mixing(), ignore="batch_mixing")[1]["batch_mixing"] == "not run: `ignore` lists it"


def test_the_findings_of_the_watched_fit_come_too():
    (finding,), lines = diagnosed(Cut())
    assert (finding.check, lines["batch_mixing"][:6]) == ("no_grad", "passed")


def test_a_fit_that_crashes():
    class Graphless(Net):
        def training_step(self, batch):
            return super().training_step(batch).detach()

    (finding,), lines = diagnosed(Graphless())
    assert (finding.check, set(lines.values())) == ("no_grad", {"not run: the watched fit has failed"})


def test_an_experiment_that_raises_costs_only_itself_and_logs_its_traceback(caplog, monkeypatch):
    class OnlyFloat32(Net):
        def forward(self, x):
            assert self.head.weight.dtype is torch.float32, "no kernel for that"
            return super().forward(x)

    monkeypatch.setattr(logging.getLogger("lightning_gradwatch"), "propagate", True)
    found, lines = diagnosed(OnlyFloat32)
    assert "AssertionError: no kernel for that" in caplog.text
    assert (found, lines.pop("wrong_gradient")) == ([], "not run: it raised AssertionError: no kernel for that")
    assert sum(line.startswith("passed") for line in lines.values()) == 3


def test_a_step_that_cannot_be_repeated_is_not_passed():
    class OwnGenerator(Net):
        def forward(self, x):
            return super().forward(x + 0.1 * torch.tensor(np.random.default_rng().random(x.shape), dtype=x.dtype))

    lines = diagnosed(OwnGenerator)[1]
    assert {lines[name][:7] for name in EXPERIMENTS - {"update_size"}} == {"not run"}


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            x = torch.randn(8)
            yield {"x": x, "y": x[:1], "name": "a sample"}


class Popping(Mixing):
    def training_step(self, batch):
        loss = super().training_step((batch.pop("x"), batch.pop("y")))
        self.log("loss", loss)
        self.logger.experiment.add_scalar("loss", loss)
        return loss


class Data(L.LightningDataModule):
    def setup(self, stage):
        self.dataset = Endless()

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=16)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_a_data_module_with_endless_dict_batches(precision):
    found, lines = diagnosed(Popping, data := Data(), trainer_options={"precision": precision})
    assert ([finding.check for finding in found], hasattr(data, "dataset")) == (["batch_mixing"], False)
    assert [name for name, line in lines.items() if line.startswith("not run")] == ["label_leak"], lines


def test_manual_optimisation():
    found, lines = diagnosed(TwoOptimizers)
    assert (found, lines["update_size"]) == ([], "not run: the module steps its optimizers itself")
    assert {lines[name][:6] for name in ("batch_mixing", "wrong_gradient", "resume_mismatch")} == {"passed"}


def test_bad_input():
    with pytest.raises(ValueError, match="training data is empty"):
        diagnose(Net(), DataLoader([]))
    with pytest.raises(TypeError, match="or a function that builds one, got Linear"):
        diagnose(torch.nn.Linear(2, 2))
    (module := Net()).lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be copied"):
        diagnose(module)


def test_the_table_of_terms(capsys):
    class Penalised(Net):
        def training_step(self, batch):
            loss = super().training_step(batch)
            loss -= 50 * self.encoder.weight.sum()
            return loss / 2

    class Opposed(Net):
        def training_step(self, batch):
            pull, push = self(batch[0]).square().mean(), self(batch[0]).square().sum()
            return (3 * pull - push / 16) / 2

    diagnose(Penalised())
    assert "on the 1 tensor that they have in common" in capsys.readouterr().err
    findings = diagnose(Opposed())
    rows = re.findall(r"^ +(\S+) +(\S+%) +(\S+) +(`\w+`) at \S+test_diagnose.py:\d+$", capsys.readouterr().err, re.M)
    assert [row[1:] for row in rows] == [("75.0%", "-1.00", "`mean`"), ("25.0%", "-1.00", "`sum`")]
    assert float(rows[0][0]) == pytest.approx(-3 * float(rows[1][0]), rel=0.02)
    assert all(finding.severity == "note" for finding in findings)


def test_a_normal_fit_imports_no_experiment():
    printed = run_script("""
        from net import L, Net
        from lightning_gradwatch import GradWatch

        L.Trainer(callbacks=GradWatch(), max_steps=3).fit(Net())
        print("imported:", [name for name in sys.modules if "gradwatch.experiments" in name])
    """)
    assert "imported: []" in printed


SCRIPT = """
import sys; sys.path += {path!r}
from net import *
from lightning.pytorch import callbacks, loggers
from lightning_gradwatch import GradWatch

extras = [callbacks.ModelCheckpoint("saved"), callbacks.LearningRateMonitor(), GradWatch(ignore="wrong_gradient")]
options = dict(devices=2, strategy="ddp", max_epochs=3, logger=loggers.CSVLogger("logs"), callbacks=extras)
Net.configure_optimizers = lambda self: torch.optim.SGD(self.parameters(), lr=0.05)
L.Trainer(accelerator="cpu", gradient_clip_val={clip}, **options).fit(Net())
print("went on")
"""


@pytest.mark.parametrize(("clip", "code"), [(1.0, 0), (1e-7, 1)])
def test_the_environment_variable(clip, code, monkeypatch):
    Path("train.py").write_text(SCRIPT.format(path=sys.path, clip=clip))
    monkeypatch.setenv("GRADWATCH", "diagnose")
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, timeout=200)
    assert (done.returncode, "without clipping" in done.stderr) == (code, bool(code)), done.stderr
    assert "not run: `ignore` lists it" in done.stderr
    assert ("went on" in done.stdout, [path.name for path in Path().iterdir()]) == (False, ["train.py"])


def test_the_arguments_of_a_long_run_on_many_devices():
    options = {"devices": 2, "strategy": "ddp", "min_epochs": 500, "max_epochs": 1000, "logger": True}
    assert diagnosed(Net, trainer_options=options)[1]["resume_mismatch"].startswith("passed")
    assert list(Path().iterdir()) == []


def test_a_batch_that_cannot_be_copied():
    class WithLock(Net):
        def training_step(self, batch):
            return super().training_step(batch[:2])

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [*batch, threading.Lock()]

    found, lines = diagnosed(WithLock)
    assert (found, {line[:28] for line in lines.values()}) == ([], {"not run: it raised TypeError"})
