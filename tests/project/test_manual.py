"""Runs every snippet of the README and the manual. `test_check_pages.py` runs those on the pages of the checks."""

import re
import runpy
import shlex
import subprocess
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch.nn.functional as F
from net import Net
from support import QUIET, Cut, trainer_for
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchError
from lightning_gradwatch.__main__ import main

ROOT = Path(__file__).parents[2]


def snippets(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
        for number, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    ]


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, y):
        return {"loss": F.mse_loss(self.model(x), y)}


def run(code, model, epochs=6):
    """Run a snippet with the names that it takes for granted, and then the test or Trainer that it makes."""
    loader = model.train_dataloader()
    trainer = partial(L.Trainer, **QUIET, max_epochs=epochs, limit_train_batches=4)
    scope = {"Trainer": trainer, "MyModule": type(model), "model": model, "loader": loader, "loss_fn": F.mse_loss}
    scope["optimizer"] = model.configure_optimizers()
    if "hf_trainer" in code or "accelerate" in code:
        pytest.importorskip("accelerate")
    if "hf_trainer" in code:  # its models take the fields of a sample, and return the loss
        scope["model"], scope["dataset"] = WithLoss(model), [{"x": x, "y": y} for x, y in loader.dataset][:80]
    exec(code, scope)
    for name in [name for name in scope if name.startswith("test_")]:
        scope[name]()
    if "trainer" in scope:
        scope["trainer"].fit(model)
    return scope


@pytest.mark.parametrize("code", snippets("python"))
def test_python_lets_a_healthy_model_train_to_the_end(code, capsys):
    scope = run(code, Net())
    assert "trainer" not in scope or scope["trainer"].current_epoch == 6
    assert "error" not in capsys.readouterr().err


@pytest.mark.parametrize("code", snippets("python"))
def test_python_notices_a_faulty_model(code, capsys):
    try:
        scope = run(code, Cut())
    except (AssertionError, GradWatchError) as error:
        printed = str(error)
    else:
        printed = "".join(capsys.readouterr())
        assert "EarlyStopping" not in code or scope["trainer"].current_epoch == 1
    assert "no_grad" in printed


@pytest.mark.parametrize("code", snippets("sh"))
def test_shell(code, monkeypatch, capsys):
    Path("train.py").write_text("from support import *\ntrainer_for(steps=3).fit(Net())")
    for words in (shlex.split(line, comments=True) for line in code.splitlines()):
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif words[0] == "pip":  # `test_package.py` builds and installs it
            assert f"\n{words[2].strip('.[]')} = [" in (ROOT / "pyproject.toml").read_text()
        elif words[0] == "gradwatch":
            for folder in words[2:]:
                trainer_for(GradWatch(report=folder, verbose=False), steps=3).fit(Net())
            assert main(words[1:]) == 0
        else:
            *settings, _, script = words
            for setting in settings:
                monkeypatch.setenv(*setting.split("="))
            with pytest.raises(SystemExit, match="0") if "diagnose" in settings[0] else nullcontext():
                runpy.run_path(script)
            assert "no faults found in 3 steps" in capsys.readouterr().err


@pytest.mark.parametrize("code", snippets("toml"))
def test_toml(code):
    Path("pyproject.toml").write_text(code)
    taken = {name for name, setting in GradWatch()._options.settings.items() if "pyproject" in setting.source}
    assert taken == set(re.findall(r"^(\w+) =", code, re.MULTILINE))


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))], ids=lambda page: page.stem
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        target = page.parent / (file or page.name)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert target.exists(), file
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
