"""What many tests share."""

import contextlib
import gc
import hashlib
import io
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import lightning as L
import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from net import Net

from lightning_gradwatch import GradWatch, diagnose

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


SIMULATOR = None
"""Under `pytest --simulate`, the module of the simulated accelerator, on which every Trainer then trains."""

USES_A_GPU = False
"""Under `pytest --gpu`, every Trainer trains on the first CUDA device."""


def device():
    return SIMULATOR.DEVICE if SIMULATOR else torch.device("cuda:0" if USES_A_GPU else "cpu")


def on_the_device(**settings):
    """Arguments for a Trainer, with those added that make it train on `device()`."""
    if SIMULATOR:
        mixed = settings.pop("precision") if settings.get("precision", "").endswith("-mixed") else None
        return {**settings, **SIMULATOR.trainer_arguments(mixed)}
    return {**settings, "accelerator": "cuda", "devices": 1} if USES_A_GPU else {"accelerator": "cpu", **settings}


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def scripted(module):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(module)


def trainer_for(*callbacks, steps=30, **options):
    """One epoch has `steps` batches, up to 40."""
    settings = {**QUIET, "max_epochs": 1, "limit_train_batches": steps, **options}
    return L.Trainer(callbacks=list(callbacks), **on_the_device(**settings))


def fit(module, watch=None, *others, **options):
    watch = watch or GradWatch()
    trainer_for(*others, watch, **options).fit(module)
    return watch


def resumed(make, watch=None, *, first=None, **options):
    """Train for an epoch, and go on from its checkpoint for a second, with a module from another seed."""
    torch.manual_seed(1)
    trainer = trainer_for(first or GradWatch(verbose=False), **{**options, "max_epochs": 1})
    trainer.fit(make())
    trainer.save_checkpoint("first.ckpt")
    torch.manual_seed(2)
    watch = watch or GradWatch()
    trainer_for(watch, **{**options, "max_epochs": 2}).fit(make(), ckpt_path="first.ckpt")
    return watch


def fit_example(check, make, watch, **options):
    """The examples of one check show their fault only in a resumed run, and those of another take time."""
    options = {**options, "steps": 40, "max_epochs": 8} if check == "no_progress" else options
    options = {**options, "max_epochs": 2} if check == "metric_misuse" else options
    return resumed(make, watch, **options) if check == "resume_mismatch" else fit(make(), watch, **options)


def faults(watch):
    return [finding for finding in watch.findings if finding.severity != "note"]


def only_fault(watch):
    assert len(faults(watch)) == 1, "\n".join(map(str, watch.findings))
    return faults(watch)[0]


def digest(module):
    """A hash of the weights, the buffers and the random state."""
    summed = hashlib.sha256(torch.get_rng_state().numpy().tobytes())
    if device().type != "cpu":
        summed.update(getattr(torch, device().type).get_rng_state().numpy().tobytes())
    for value in module.state_dict().values():
        summed.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return summed.hexdigest()


def attachments():
    """The number of process-wide hooks and modes, and what a trace replaces for a while."""
    registries = {**vars(torch.nn.modules.module), **vars(sys.modules["torch.optim.optimizer"])}
    hooks = sum(
        len(hooks) for name, hooks in registries.items() if name.startswith("_global_") and isinstance(hooks, dict)
    )
    patchable = (
        torch.overrides.has_torch_function,
        getattr(torch._dynamo.eval_frame, "_callback_from_stance", None),
        torch.autograd._engine_run_backward,
        torch.amp.GradScaler.scale,
        torch.amp.GradScaler.step,
    )
    return (
        hooks,
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        patchable,
        gc.get_threshold(),
    )


class MemoryLogger(Logger):
    """Stands for any logger that GradWatch knows nothing about."""

    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, *args, **kwargs):
        pass

    def curve(self, key):
        return {step: row[key] for step, row in self.rows if key in row}

    def keys(self):
        return {key for _, row in self.rows for key in row}


class Logging(Net):
    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("loss", loss)
        return loss


class Cut(Logging):
    def forward(self, x):
        return self.head(self.encoder(x).detach())


class Scheduled(Net):
    def __init__(self, make, interval="step"):
        super().__init__()
        self.make, self.interval = make, interval

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
        return [optimizer], [{"scheduler": self.make(optimizer), "interval": self.interval}]


class Unused(Net):
    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Linear(2, 2)


class NanAt(Logging):
    """The loss stays finite, and the gradient does not."""

    def __init__(self, step):
        super().__init__()
        self.bad_step = step

    def training_step(self, batch):
        return super().training_step(batch) + (self(batch[0]).sum() * 0 + (self.global_step != self.bad_step)).sqrt()


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


class TwoOptimizers(Manual):
    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            optimizer.step()
        self.log("loss", loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=1e-2) for part in (self.encoder, self.head)]


def stack(layers, width=8):
    """A healthy model of `2 * layers + 4` tensors."""

    class Stack(Logging):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(layers))

        def forward(self, x):
            for block in self.blocks:
                x = x + block(x).tanh() / layers
            return super().forward(x)

    return Stack()


def both(make, watch=None, **options):
    """The modules of an unwatched and a watched fit, which must end alike, and the callback."""
    modules, digests, watch = [], [], watch or GradWatch()
    for callbacks in ([], [watch]):
        torch.manual_seed(0)
        modules.append(make())
        trainer_for(*callbacks, **options).fit(modules[-1])
        digests.append(digest(modules[-1]))
    assert digests[0] == digests[1]
    return *modules, watch


def run_script(code, **environment):
    """Run code in a process of its own, which can import the tests' helpers. Returns all that it printed."""
    Path("script.py").write_text(f"import sys; sys.path += {sys.path!r}\n{textwrap.dedent(code)}", encoding="utf-8")
    environment = {**os.environ, **environment}
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, env=environment, timeout=200)
    printed = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, printed
    return printed


def rendered(watch):
    """Every finding with its step, without what changes with an edit of the tests or with the processor."""
    text = "\n".join(f"step {finding.step}: {finding}" for finding in watch.findings)
    text = re.sub(r"\S*/(\w+\.py)", r"\1", text)
    text = re.sub(r"(?<=\.py:)\d+|^ +\d+(?= \|)", "N", text, flags=re.MULTILINE)
    return re.sub(r"(?<![\w.])\d+\.\d+(e[+-]?\d+)?|\d+e-0\d", "X", text)


def check_snapshot(watch, request):
    """Call it last in a test. After a deliberate change, `pytest --snapshot-update` rewrites the snapshots."""
    if device().type != "cpu":  # it draws other numbers
        return
    if not torch.__version__.startswith("2.13"):
        pytest.skip("all but the snapshot has passed, which holds the numbers and names of torch 2.13")
    assert rendered(watch) == request.getfixturevalue("snapshot")


def scaled(scale):
    kind = device().type
    return {"plugins": MixedPrecision("16-mixed", kind, torch.amp.GradScaler(kind, init_scale=scale))}


def diagnosed(module, loader=None, **options):
    """The faults that `diagnose` finds, and what it prints after the name of each experiment."""
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        findings = diagnose(module, loader, **options)
    lines = dict(re.findall(r"^  [\w ,]+ \((\w+)\) +(.*)", printed.getvalue(), re.MULTILINE))
    return [finding for finding in findings if finding.severity != "note"], lines
