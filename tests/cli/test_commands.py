"""`gradwatch show` and `gradwatch compare`, as installed, on the reports of real runs."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from faulty_models import CutLater
from lightning.pytorch.loggers import CSVLogger
from model import Troubled
from net import Net
from support import Cut, NanAt, Unused, fit, stack
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from lightning_gradwatch import GradStatsMonitor, GradWatch

SCHEMA_1 = Path(__file__).parents[1] / "fixtures" / "report_1.json"


def gradwatch(*arguments, **environment):
    command = [shutil.which("gradwatch", path=Path(sys.executable).parent), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})
    assert bool(done.stderr) == (done.returncode == 2), done.stderr
    return done.returncode, done.stdout or done.stderr


def run(folder, make, seed=0, monitor=GradWatch, **options):
    torch.manual_seed(seed)
    return fit(make(), monitor(report=folder, verbose=False), **options)


def differences(a="a", b="b", *flags):
    code, printed = gradwatch("compare", a, b, *flags)
    lines = printed.partition("\n\n")[0].splitlines()
    assert code == (0 if lines == ["No difference."] else 1), printed
    return lines if code else []


def with_optimizer(make):
    return type("Configured", (Net,), {"configure_optimizers": lambda self: make(self.parameters())})


def test_show_prints_each_finding_once_and_notes_last():
    watch = run("out", Troubled, steps=15)
    code, printed = gradwatch("show", "out")
    severities = re.findall(r"^(\w+)\[", printed, re.MULTILINE)
    counts = json.loads(Path("out/report.json").read_text())["counts"]
    assert code == 1
    assert all(str(finding) in printed for finding in watch.findings if finding.severity != "note")
    assert severities[-counts["note"] :] == ["note"] * severities.count("note")
    assert "finished at step 14" in printed


def test_show_exits_with_0_if_no_fault_is_open():
    class Fixed(Net):
        def forward(self, x):
            return Cut.forward(self, x) if self.global_step < 4 else super().forward(x)

    run("out", Fixed)
    code, printed = gradwatch("show", "out/report.html")
    assert (code, "resolved at step 4" in printed) == (0, True)


def test_a_run_is_a_report_or_any_folder_above_one():
    for _ in range(2):
        fit(Cut(), logger=CSVLogger("logs [1]"), steps=3)
        code, printed = gradwatch("show", "logs [1]")
        Path("logs [1]/lightning_logs/report.json").write_text("{}")  # another tool's
    assert code == 2
    assert re.search(r"2 runs.*version_0/gradwatch/report.json and .*version_1", printed)
    version = Path("logs [1]/lightning_logs/version_0")
    for path in (version, version / "gradwatch", version / "gradwatch/report.json", f"file://{version.resolve()}"):
        assert gradwatch("show", path)[0] == 1


def test_the_commands_import_neither_torch_nor_lightning():
    run("out", Cut, steps=3)
    for command in (["show", "out"], ["compare", "out", "out"]):
        line = [sys.executable, "-X", "importtime", "-m", "lightning_gradwatch", *command]
        done = subprocess.run(line, capture_output=True, text=True)
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
        assert "1 error" in done.stdout
        assert imported & {"json", "torch", "lightning", "pytorch_lightning", "PIL"} == {"json"}


def test_a_name_stays_text_on_any_terminal():
    def make():
        (module := Net()).add_module("\x1b[2Jé\n", nn.Linear(1, 1))
        return module

    run("a", Net, steps=3)
    run("b", make, steps=30)
    for command in (["show", "b"], ["compare", "a", "b"]):
        assert "\\x1b[2J\\xe9\\n" in gradwatch(*command, PYTHONIOENCODING="ascii")[1]


def test_a_bad_file_gets_one_line():
    run("good", Cut, steps=3)
    text = Path("good/report.json").read_text()
    report = json.loads(text)
    files = {
        "is cut off": text[: len(text) // 2],
        "from the newer GradWatch": json.dumps({**report, "schema_version": 2}),
        "is not a GradWatch report": '{"tests": 3}',
        "Expecting value": "step,loss",
        "missing required field `findings`": json.dumps(
            {key: value for key, value in report.items() if key != "findings"}
        ),
        "is damaged": json.dumps({**report, "layers": {**report["layers"], "steps": []}}),
    }
    Path("folder").mkdir()
    paths = {"does not exist": "missing", "has no report.json": "folder"}
    for number, (says, content) in enumerate(files.items()):
        Path(paths.setdefault(says, f"{number}.json")).write_text(content)
    for says, path in paths.items():
        code, printed = gradwatch("compare", "good", path)
        assert (code, printed.count("\n"), says in printed, path in printed) == (2, 1, True, True), printed
    assert gradwatch("show", "0.json")[0] == gradwatch("compare", "good")[0] == 2


def test_a_report_of_0_1_0_is_used_as_far_as_it_goes():
    code, printed = gradwatch("show", SCHEMA_1)
    assert code == 1
    assert re.findall(r"^(\w+)\[", printed, re.MULTILINE) == ["error"] * 3 + ["warning", "error", "note"]
    run("same", Troubled, steps=15)
    assert differences(SCHEMA_1, "same") == []
    assert "layers, as A is from GradWatch 0.1.0" in gradwatch("compare", SCHEMA_1, "same")[1]

    class Changed(Troubled):
        def __init__(self):
            super().__init__()
            self.spare.requires_grad_(False)

    run("changed", Changed, steps=15)
    assert "only in A: error[no_grad]: spare" in "\n".join(differences(SCHEMA_1, "changed"))


def test_causes_come_before_symptoms():
    class Changed(Cut):
        def __init__(self):
            super().__init__()
            self.head, self.scale = nn.Linear(32, 1, bias=False), nn.Parameter(torch.ones(()))
            self.encoder.bias.requires_grad_(False)

        def forward(self, x):
            return super().forward(x) * self.scale

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=3e-3)

    run("a", Net)
    run("b", Changed, steps=40, max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=5, precision="bf16-mixed")
    *found, length = differences()
    assert length == "length: 30 -> 40 steps"
    assert found[:3] == [
        "added: scale (1 tensor)",
        "removed: head.bias (1 tensor)",
        "frozen: encoder.bias (1 tensor)",
    ]
    assert found[3:6] == ["optimizer: Adam -> AdamW", "learning rate: 0.01 -> 0.003", "weight_decay: 0 -> 0.01"]
    assert found[-6:-3] == [
        "gradient clipping: none -> norm 5",
        "accumulation: 1 -> 2",
        "precision: 32-true -> bf16-mixed",
    ]
    assert re.fullmatch(r"only in B: error\[no_grad\]: encoder.weight .* at .*support.py:\d+, from step 0", found[-3])
    assert found[-2] == "gradient of encoder: None or zero in B, from step 0"
    assert found[-1].startswith("loss: from ")
    assert "unfrozen: encoder.bias (1 tensor)" in differences("b", "a")


def test_long_lists_are_shortened_unless_all_is_asked_for():
    def make(width):
        module = Net()
        module.parts = nn.ParameterList(torch.zeros(width, size) for size in range(1, 12)).requires_grad_(False)
        return module

    run("a", partial(make, 2), steps=3)
    run("b", partial(make, 3), steps=3)
    assert differences()[0::8] == [
        "reshaped: parts.0 ([2, 1] -> [3, 1])",
        "... and 3 more of this kind; --all lists them",
    ]
    assert len(differences("a", "b", "--all")) == 11


def test_a_schedule_that_departs():
    def scheduled(end):
        def make(params):
            optimizer = torch.optim.Adam(params, lr=1e-2)
            scheduler = LambdaLR(optimizer, lambda step: 1 if step < end else 0.3)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        return with_optimizer(make)

    run("a", scheduled(100))
    run("b", scheduled(12))
    assert differences() == ["learning rate: departs at step 12, 0.01 -> 0.003"]


def test_the_same_fault_in_both_runs_is_no_difference():
    run("a", Unused)
    run("b", Unused, seed=1, steps=40)
    run("nan", partial(NanAt, 20))
    assert differences() == ["length: 30 -> 40 steps"]
    assert [line.partition("]")[0] for line in differences("a", "nan")[1:3]] == [
        "only in B: error[nonfinite_grad",
        "only in A: error[no_grad",
    ]


def deep(*, drop_from=None, blocks=(137,)):
    module = stack(200)
    for param in (param for block in blocks for param in module.blocks[block].parameters()):
        param.register_hook(
            lambda grad: grad / 100 if drop_from is not None and module.global_step >= drop_from else grad
        )
    return module


def test_a_hundredfold_drop_in_one_block_of_200_comes_first():
    run("a", deep, steps=40, max_epochs=2)
    run("seed", deep, seed=1, steps=40, max_epochs=2)
    run("b", partial(deep, drop_from=43), seed=2, steps=40, max_epochs=2)
    assert differences("a", "seed") == []
    factor, step = re.fullmatch(
        r"gradient of blocks.137: (\d+) times smaller in B, from about step (\d+)", differences()[0]
    ).groups()
    assert (50 <= int(factor) <= 200, abs(int(step) - 43) <= 1) == (True, True)
    assert all("blocks.137" in line for line in differences())


def test_a_drop_that_passes_down_a_stack_is_one_line():
    class Chain(Net):
        def __init__(self, factor):
            super().__init__()
            self.blocks, self.factor = nn.ModuleList(nn.Linear(8, 8) for _ in range(12)), factor

        def forward(self, x):
            for number, block in enumerate(self.blocks):
                x = x + 0.1 * block(x).tanh()
                if number == 7 and self.global_step >= 10:
                    x.register_hook(lambda grad: grad * self.factor)
            return super().forward(x)

    run("a", partial(Chain, 1))
    run("b", partial(Chain, 300))
    assert re.match(r"gradient of blocks.0 to blocks.7: \d+ times larger in B, from step 10", differences()[0])


def test_updates_that_depart_under_equal_gradients():
    class Held(Net):
        def optimizer_step(self, *args):
            before = [param.detach().clone() for param in self.head.parameters()]
            hook = args[2].optimizer.register_step_post_hook(lambda *_: self.pull_back(before))
            super().optimizer_step(*args)
            hook.remove()

        def pull_back(self, before):
            for param, earlier in zip(self.head.parameters(), before, strict=True):
                param.data.lerp_(earlier, 0.999)

    run("a", Net, log_every_n_steps=5)
    run("b", Held, log_every_n_steps=5)
    assert re.match(r"update of head: \d+ times smaller in B, from step 0", differences()[0])


def test_a_gradient_that_ends_is_seen_without_the_checks():
    run("a", Net, monitor=GradStatsMonitor, max_epochs=2)
    run("b", CutLater, monitor=GradStatsMonitor, max_epochs=2)
    assert re.fullmatch(r"gradient of encoder: None or zero in B, from step \d+", differences()[0])


def test_a_short_trial_is_compared_with_the_start_of_a_long_run():
    run("long", Net, steps=40, max_epochs=40)
    run("short", Net, seed=1, steps=37, log_every_n_steps=7)
    run("scaled", type("Scaled", (Net,), {"training_step": lambda self, batch: Net.training_step(self, batch) / 1e3}))
    assert differences("long", "short") == ["length: 1,600 -> 37 steps"]

    class Dropping(Net):
        def on_after_backward(self):
            for param in self.encoder.parameters() if self.global_step >= 22 else ():
                param.grad /= 100

    run("dropping", Dropping, steps=36)
    assert re.match(
        r"gradient of encoder: \d+ times smaller in B, from about step 2[123]", differences("long", "dropping")[0]
    )
    assert re.match(
        r"gradient of encoder and head: \d+ times smaller in B, from step 0", differences("long", "scaled")[0]
    )


def test_a_nan_and_a_crash_are_seen_without_the_checks():
    class Crashing(Net):
        def training_step(self, batch):
            raise KeyError

    run("a", Cut)
    run("b", partial(NanAt, 20), monitor=GradStatsMonitor)
    with pytest.raises(KeyError):
        run("crash", Crashing)
    assert differences()[0] == "only in B: the gradient is NaN or infinite from step 20 to the end"
    assert "Not compared: the findings of no_grad, which B did not check." in gradwatch("compare", "a", "b")[1]
    assert differences("a", "crash")[-1] == "only in B: an exception ended the run at step 0"
    assert (
        "could not judge 1 step: some of the run could not be checked (0 of 4 tensors trained)\n"
        in gradwatch("show", "crash")[1]
    )


def test_a_layer_that_is_unfrozen_later():
    class Gradual(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.encoder.requires_grad_(batch_idx >= 15)

    run("a", Net)
    run("b", Gradual)
    assert differences() == ["not trained in B from step 0 to about 14: encoder"]


def test_a_loss_that_no_longer_falls_is_a_difference():
    class Shuffled(Net):
        def training_step(self, batch):
            return super().training_step((batch[0], batch[1].flip(0)))

    run("a", Net, monitor=GradStatsMonitor, max_epochs=4)
    run("b", Shuffled, monitor=GradStatsMonitor, max_epochs=4)
    assert re.fullmatch(r"loss: from .* to 0.0\d+ in A, but from .* in B, over steps 0 to 119", differences()[-1])


class Experts(Net):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        return super().forward(x + self.experts[int(torch.tensor([20.0, 20, 2, 1]).multinomial(1))](x))


class Exact(Net):
    """Its gradients fall by many orders, at a pace that depends on the seed."""

    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(8, 2), nn.Linear(2, 1)

    def training_step(self, batch):
        return F.mse_loss(self.head(self.encoder(batch[0])), batch[0][:, :1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Gated(Net):
    """Each branch's gradient is in proportion to a gate that wanders about zero."""

    def __init__(self):
        super().__init__()
        self.blocks, self.slope = nn.ModuleList(nn.Linear(8, 8) for _ in range(12)), nn.PReLU()
        for block in self.blocks:
            block.gate = nn.ParameterList([torch.zeros(())])

    def forward(self, x):
        for block in self.blocks:
            x = x + block.gate[0] * self.slope(block(x))
        return super().forward(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)


class OnPlateau(Net):
    def training_step(self, batch):
        self.log("loss", loss := super().training_step(batch))
        return loss

    def configure_optimizers(self):
        scheduler = ReduceLROnPlateau(optimizer := super().configure_optimizers(), factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "loss"}}


@pytest.mark.parametrize("model", [Experts, Exact, OnPlateau, Gated])
def test_two_seeds_of_one_recipe_show_nothing(model):
    for seed in range(3):
        run(str(seed), model, seed, steps=20, max_epochs=10)
    assert differences("0", "1") == differences("1", "2") == differences("2", "0") == []


def test_a_checkpoint_that_is_given_by_mistake_is_not_read():
    with open("last.ckpt", "wb") as file:
        file.truncate(200 << 20)
    code, printed = gradwatch("show", "last.ckpt")
    assert (code, "128 MB" in printed) == (2, True)
