"""The faulty and the healthy models, in the loops that people use beside Lightning's Trainer."""

import inspect
import json
from pathlib import Path

import lightning as L
import pytest
import torch
from faulty_models import FAULTS, RunsAwayDownwards, TimesZero  # clipping keeps the second from running away
from healthy_models import HEALTHY
from net import Net
from support import Cut, device, faults
from torch import nn

from lightning_gradwatch import watch

STEPS, CLIP = 40, 0.5


class Task(nn.Module):
    """Gives a LightningModule's loss and its count of steps to a loop that knows nothing of Lightning."""

    def __init__(self, make):
        super().__init__()
        self.step = 0
        self.module = type(make.__name__, (make,), {"global_step": property(lambda _: self.step)})()
        self.batches = [[part.to(device()) for part in batch] for batch in self.module.train_dataloader()][:STEPS]
        self.module.to(device())
        self.optimizer = self.module.configure_optimizers()
        self.optimizer.register_step_post_hook(lambda *_: setattr(self, "step", self.step + 1))

    def forward(self, x, y):
        return {"loss": self.module.training_step((x, y))}


def plain(task):
    norms = []
    for batch in task.batches:
        task.optimizer.zero_grad()
        task(*batch)["loss"].backward()
        norms.append(nn.utils.clip_grad_norm_(task.parameters(), CLIP))
        task.optimizer.step()
    return norms


def fabric(task):
    runner, norms = L.Fabric(accelerator=device().type, devices=1), []
    model, optimizer = runner.setup(task, task.optimizer)
    for batch in task.batches:
        optimizer.zero_grad()
        runner.backward(model(*batch)["loss"])
        norms.append(runner.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=False))
        optimizer.step()
    return norms


def accelerate(task):
    accelerator = pytest.importorskip("accelerate").Accelerator
    runner, norms = accelerator(cpu=device().type == "cpu", gradient_accumulation_steps=2), []
    model, optimizer = runner.prepare(task, task.optimizer)
    for batch in (batch for batch in task.batches for _ in range(2)):
        with runner.accumulate(model):
            runner.backward(model(*batch)["loss"])
            if runner.sync_gradients:
                norms.append(runner.clip_grad_norm_(model.parameters(), CLIP))
            optimizer.step()
            optimizer.zero_grad()
    return norms


def hugging_face(task):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=device().type == "cpu",
        dataloader_pin_memory=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
    )
    rows = [{"x": x, "y": y} for x, y in task.batches]
    trainer = transformers.Trainer(task, arguments, lambda rows: rows[0], rows, optimizers=(task.optimizer, None))
    trainer.train()
    return [row["grad_norm"] for row in trainer.state.log_history[:-1]]


def needs_no_trainer(model, options):
    own = [base for base in model.__mro__ if issubclass(base, Net)]
    source = "".join(map(inspect.getsource, own))
    words = (
        "def on_",
        "def optimizer_",
        "trainer",
        "current_epoch",
        "automatic_optimization",
        "lr_scheduler",
        "self.log",
        "LBFGS",
        "Lazy",
        "def backward",
    )
    takes_a_batch = list(inspect.signature(model.training_step).parameters) == ["self", "batch"]
    return not options and takes_a_batch and not any(word in source for word in words)


ONLY_REAL = pytest.mark.not_simulated("place in Fabric or Accelerate")
FRAMEWORKS = [pytest.param(loop, marks=ONLY_REAL) for loop in (fabric, accelerate, hugging_face)]
HEALTHY_MODELS = [getattr(case, "values", case) for case in HEALTHY]


def watched(loop, make):
    torch.manual_seed(0)
    task = Task(make)
    with watch(task, verbose=False, report=False) as watcher:
        loop(task)
    return watcher


@pytest.mark.parametrize(
    ("model", "check"),
    [case[:2] for case in FAULTS if needs_no_trainer(case[0], case[5]) and case[0] is not RunsAwayDownwards],
)
def test_a_fault_is_found_in_a_plain_loop(model, check):
    assert check in [finding.check for finding in faults(watched(plain, model))]


@pytest.mark.parametrize("model", [model for model, options in HEALTHY_MODELS if needs_no_trainer(model, options)])
def test_a_healthy_model_is_quiet_in_a_plain_loop(model):
    assert not faults(watched(plain, model))


@pytest.mark.parametrize("loop", FRAMEWORKS)
@pytest.mark.parametrize(("model", "checks"), [(Net, []), (Cut, ["no_grad"]), (TimesZero, ["zero_grad"])])
def test_the_other_loops_give_the_same_findings(loop, model, checks):
    assert [finding.check for finding in faults(watched(loop, model))] == checks


@pytest.mark.parametrize("loop", [plain, *FRAMEWORKS])
def test_the_norms_are_the_frameworks_own_from_before_clipping(loop):
    task = Task(Net)
    with watch(task, report="report"):
        norms = list(map(float, loop(task)))
    report = json.loads(Path("report/report.json").read_text())
    assert max(norms) > 2 * CLIP
    assert [point["mean"] for point in report["history"]["grad_norm"]] == pytest.approx(norms, rel=1e-4)
    assert (len(report["history"]["loss"]), report["colour"]) == (STEPS, "green")
    assert report["setup"]["optimizers"][0]["name"] == "Adam"
