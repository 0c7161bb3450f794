"""Saying where a NaN began, skipping its step, capturing it, and replaying it."""

import copy
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import sharding
import torch
import torch.nn.functional as F
from net import Net
from ranks import on_two_ranks
from sharding import NEW
from support import (
    Cut,
    Manual,
    MemoryLogger,
    NanAt,
    TwoOptimizers,
    Unused,
    both,
    device,
    faults,
    fit,
    only_fault,
    resumed,
    scaled,
)
from torch import nn
from torch.utils.data import DataLoader

from lightning_gradwatch import GradWatch, GradWatchError, replay, watch
from lightning_gradwatch.nonfinite.replay import TrainerReplayer
from lightning_gradwatch.testing import assert_trains

LINE = "return self.head(features * (1 + 0 * spread.sqrt()))"


class Fragile(Net):
    """Its gradient is NaN on the batches `bad`, on one rank. It notes its whole state before each batch."""

    def __init__(self, bad=(9,), rank=0):
        super().__init__()
        self.bad, self.bad_rank, self.spoil, self.states = bad, rank, False, {}

    def forward(self, x):
        features = F.dropout(self.encoder(x).tanh(), 0.1)
        spread = features.square().sum() * (not self.spoil)
        return self.head(features * (1 + 0 * spread.sqrt()))

    def on_train_batch_start(self, batch, batch_idx):
        optimizers = [optimizer.state_dict()["state"] for optimizer in self.trainer.optimizers]
        self.states[batch_idx] = frozen([dict(self.named_parameters()), optimizers])

    def training_step(self, batch, batch_idx):
        self.spoil = batch_idx in self.bad and self.global_rank == self.bad_rank
        return super().training_step(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2, weight_decay=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}]


def frozen(value):
    """The bits of all the tensors in nested containers."""
    if isinstance(value, torch.Tensor):
        return (value.to_local() if hasattr(value, "to_local") else value).numpy(force=True).tobytes()
    return [frozen(part) for part in (value.values() if isinstance(value, dict) else value)]


def stood_still(module):
    return [index for index in module.states if module.states[index] == module.states.get(index + 1)]


class DirtyData(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def training_step(self, batch):
        return F.mse_loss(self(self.norm(batch["inputs"][0])), batch["target"])

    def train_dataloader(self):
        batches = [{"target": torch.randn(4, 1), "inputs": [torch.randn(4, 8)]} for _ in range(8)]
        batches[5]["inputs"][0][1, 2] = math.inf
        return DataLoader(batches, batch_size=None)


def test_the_finding_says_where():
    finding = only_fault(fit(Fragile(bad=(3,)), steps=4))
    assert "(epoch 0, batch 3: the loss was " in finding.cause
    assert "the batch itself is finite" in finding.cause
    cause = only_fault(fit(DirtyData(), steps=8, accumulate_grad_batches=4)).cause
    assert "batch 5: the loss was NaN, and `batch['inputs'][0]` holds a NaN or Inf in row 1)" in cause


def test_the_finding_names_the_first_layer_that_is_hit_and_the_ways_to_the_line():
    finding = only_fault(fit(Fragile(bad=(3,)), steps=4))
    assert "`head` is still finite and `encoder` is hit first" in finding.cause
    assert finding.location is None
    assert 'explain="replay"' in finding.help
    assert "capture=True" in finding.help
    assert "it reaches even the last layer, `head`" in only_fault(fit(NanAt(5), steps=6)).cause


@pytest.mark.parametrize("explain", [None, "always"])
@pytest.mark.parametrize("make", [lambda: NanAt(5), lambda: compiled(NanAt(5), []), lambda: compiled(Cut(), [])])
def test_no_step_runs_twice_unless_that_is_asked_for(make, explain):
    module, steps = make(), []
    module.register_forward_pre_hook(lambda module, arguments: steps.append(module.global_step))
    assert faults(fit(module, GradWatch(explain=explain), steps=12))
    assert steps.count(5) == steps.count(11) == steps.count(3)
    assert len(steps) == 12 * steps.count(3)


def test_a_nan_that_returns_after_a_skip_gets_its_line():
    first, second = faults(fit(Fragile(bad=(5, 17, 19)), GradWatch(skip_nonfinite=True), steps=22))
    assert (first.step, first.location) == (5, None)
    assert (second.step, second.location.source) == (17, LINE)


def test_a_nan_that_a_scaler_keeps_skipping_gets_its_line():
    watch = fit(Fragile(bad=range(5, 40)), steps=40, **scaled(2.0**10))
    assert only_fault(watch).location.source == LINE


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_clip_val": 0.5}, {"precision": "bf16-mixed"}, {"accumulate_grad_batches": 4}],
    ids=str,
)
def test_a_skipped_step_changes_nothing(options):
    module, logger = Fragile(), MemoryLogger()
    watch = fit(
        module,
        GradWatch(skip_nonfinite=True, strict=True, report=False, explain="replay"),
        steps=16,
        logger=logger,
        **options,
    )
    window = options.get("accumulate_grad_batches", 1)
    assert [index for index in stood_still(module) if (index + 1) % window == 0] == [9 if window == 1 else 11]
    finding = only_fault(watch)
    assert (finding.severity, finding.location.source, finding.resolved_at) == ("warning", LINE, None)
    assert max(logger.curve("gradwatch/skipped_steps").values()) == 1
    assert module.lr_schedulers().last_epoch == 16 // window
    assert all(param.isfinite().all() for param in module.parameters())


def test_without_a_nan_the_option_changes_nothing():
    assert both(lambda: Fragile(bad=()), GradWatch(skip_nonfinite=True), steps=6)[2].findings == []


@pytest.mark.parametrize("base", [Manual, TwoOptimizers])
def test_skipping_under_manual_optimisation(base, capsys):
    class ByHand(base):
        states: dict = {}  # noqa: RUF012
        on_train_batch_start = Fragile.on_train_batch_start

        def loss(self, batch):
            return super().loss(batch) * (math.nan if len(self.states) == 5 else 1)

    assert only_fault(fit(module := ByHand(), GradWatch(skip_nonfinite=True), steps=8)).severity == "warning"
    assert stood_still(module) == [4]
    assert "; 1 step skipped" in capsys.readouterr().err


def test_a_scalers_own_skipping_is_left_alone():
    logger = MemoryLogger()
    watch = fit(Net(), GradWatch(skip_nonfinite=True, report=False), steps=20, logger=logger, **scaled(2.0**24))
    assert faults(watch) == []
    assert max(logger.curve("gradwatch/epoch/nonfinite_steps").values()) > 0
    assert set(logger.curve("gradwatch/skipped_steps").values()) == {0}


def test_spoiled_buffers_are_restored_or_reported():
    class WithAQueue(DirtyData):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.zeros(100_000))
            self.register_buffer("mask", torch.full((2,), -math.inf))

        def training_step(self, batch):
            self.queue[self.global_step] = batch["inputs"][0].sum()
            return super().training_step(batch)

    skipped, spoiled = faults(fit(module := WithAQueue(), GradWatch(skip_nonfinite=True), steps=8))
    assert (skipped.step, spoiled.params) == (5, ("queue",))
    assert module.norm.running_mean.isfinite().all()
    assert module.norm.running_var.isfinite().all()


def test_twenty_skips_in_a_row_end_the_run():
    with pytest.raises(GradWatchError, match="20 steps in a row") as caught:
        fit(module := Fragile(bad=range(3, 40)), GradWatch(skip_nonfinite=True), steps=40)
    assert max(module.states) == 22
    assert "skipping cannot help" in str(pickle.loads(pickle.dumps(caught.value)))
    assert {
        found.severity for found in faults(fit(Fragile(bad=range(3, 22)), GradWatch(skip_nonfinite=True), steps=25))
    } == {"warning"}


def test_the_count_of_skips_survives_a_resume(capsys):
    resumed(lambda: Fragile(bad=(2,)), GradWatch(skip_nonfinite=True), first=GradWatch(skip_nonfinite=True), steps=4)
    assert "; 2 steps skipped" in capsys.readouterr().err.splitlines()[-1]


def test_setups_in_which_it_cannot_be_kept_are_refused():
    class Lbfgs(Net):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    with pytest.raises(ValueError, match="check_every_n_steps must be 1, got 2"):
        GradWatch(skip_nonfinite=True, check_every_n_steps=2)
    with pytest.raises(ValueError, match="LBFGS moves the weights"):
        fit(Lbfgs(), GradWatch(skip_nonfinite=True))
    with (
        pytest.raises(ValueError, match="LBFGS"),
        watch(net := Net(), torch.optim.LBFGS(net.parameters()), skip_nonfinite=True),
    ):
        pass


def plain_loop(model, loss_of=torch.Tensor.mean, **options):
    optimizer, states = torch.optim.AdamW(model.to(device()).parameters()), []
    with watch(model, optimizer, **options) as watched:
        for step in range(6):
            states.append(frozen([dict(model.named_parameters()), optimizer.state_dict()["state"]]))
            optimizer.zero_grad()
            result = model(torch.randn(4, 8).to(device()), scale=float(step != 4))
            (loss_of(result) if step == 4 else result.mean()).backward()
            optimizer.step()
        pickle.dumps(copy.deepcopy(model))  # its hooks must not stand in the way
    return watched, states


class Rooted(nn.Linear):
    def forward(self, x, scale):
        return (super().forward(x).square() * scale + (self.out_features > 1)).sqrt()


def test_skipping_and_capturing_in_a_plain_loop():
    watched, states = plain_loop(model := Rooted(8, 1), skip_nonfinite=True, capture=True)
    assert [step for step in range(5) if states[step] == states[step + 1]] == [4]
    assert "gradwatch/capture_step4_rank0.pt" in only_fault(watched).help
    assert not model._forward_hooks
    (finding,) = replay("gradwatch/capture_step4_rank0.pt", Rooted(8, 1))
    assert (finding.step, finding.location.source.endswith(".sqrt()")) == (4, True)


def test_a_plain_loops_nan_that_begins_in_its_loss():
    plain_loop(Rooted(8, 2), lambda result: (result * 0).sqrt().sum(), capture=True)
    assert "the loss gives" in replay("gradwatch/capture_step4_rank0.pt", Rooted(8, 2))[0].message


def captured(module=None, **options):
    with pytest.raises(GradWatchError) as caught:
        fit(module or Fragile(), GradWatch(capture=True, strict=True, report="out"), steps=12, **options)
    (path,) = Path("out").glob("*.pt")
    assert str(path) in caught.value.findings[0].help
    return path


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 4}, {"precision": "bf16-mixed"}], ids=str)
def test_a_captured_step_is_replayed_with_its_line(options):
    path = captured(trained := Fragile(), **options)
    content = torch.load(path, weights_only=True)
    assert torch.equal(content["weights"]["head.weight"].cpu(), trained.head.weight.cpu())
    assert len(content["batches"]) == options.get("accumulate_grad_batches", 1)
    assert path.stat().st_size < 20_000 * (1 + len(content["batches"]))
    before, random_state = frozen((fresh := Fragile()).state_dict()), torch.get_rng_state()
    (finding,) = replay(path, fresh)
    assert (finding.check, finding.location.source, finding.step) == ("nonfinite_grad", LINE, content["step"])
    assert finding.cause.count("(epoch 0, batch ") == 1
    assert f"batch {content['batches'][-1]['index']}:" in finding.cause
    assert frozen(fresh.state_dict()) == before
    assert torch.equal(random_state, torch.get_rng_state())


def test_the_random_state_the_position_and_manual_optimisation_are_replayed():
    class Noting(Manual):
        draws: list = []  # noqa: RUF012

        def loss(self, batch):
            self.draws.append((self.global_step, self.current_epoch, torch.rand(()).item()))
            return (super().loss(batch) * (self.global_step != 15)).sqrt()

    path = captured(Noting(), max_epochs=2)
    assert ".sqrt()" in replay(path, Noting())[0].location.source
    assert Noting.draws[-1] == Noting.draws[-2]
    assert Noting.draws[-1][:2] == (15, 1)


def test_files_and_modules_that_do_not_fit():
    path, wider = captured(), Fragile()
    content, wider.head = torch.load(path, weights_only=True), nn.Linear(32, 2)
    Path("cut.pt").write_bytes(path.read_bytes()[:500])
    torch.save({**content, "gradwatch_capture": 2}, "newer.pt")
    torch.save({**content, "batches": None}, "odd.pt")
    torch.save({"state_dict": {}}, "other.pt")
    for file, module, says in [
        ("cut.pt", Fragile(), "is damaged"),
        ("odd.pt", Fragile(), "its field 'batches'"),
        ("newer.pt", Fragile(), "has format 2"),
        ("other.pt", Fragile(), "not a file that"),
        (path, wider, r"another model: head.bias is \[1\] in the file, and \[2\]"),
        (path, Fragile(bad=()), "does not fail again"),
    ]:
        with pytest.raises(ValueError, match=says):
            replay(file, module)
    with pytest.raises(FileNotFoundError):
        replay("missing.pt", Fragile())
    with pytest.raises(TypeError, match="needs the LightningModule"):
        replay(path, nn.Linear(1, 1))


def test_a_capture_that_cannot_be_written_costs_only_the_file():
    class WithAnArray(Fragile):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [*batch, np.zeros(2)]

        def training_step(self, batch, batch_idx):
            return super().training_step(batch[:2], batch_idx)

    with pytest.warns(UserWarning, match="could not capture step 9.*ndarray"):
        assert only_fault(fit(WithAnArray(), GradWatch(capture=True, report="out"), steps=10)).step == 9
    assert sorted(path.name for path in Path("out").iterdir()) == ["report.html", "report.json"]
    Path("gradwatch").write_text("a file in place of the folder")
    with pytest.warns(UserWarning, match="could not capture step 9"):
        assert only_fault(fit(Fragile(), GradWatch(capture=True), steps=10)).check == "nonfinite_grad"


class Gathering(Fragile):
    def training_step(self, batch, batch_idx):
        self.all_gather(batch[0])
        return super().training_step(batch, batch_idx) * (math.nan if self.spoil else 1)


class Reducing(Fragile):
    def training_step(self, batch, batch_idx):
        torch.distributed.all_reduce(torch.ones(1))
        return super().training_step(batch, batch_idx)


def on_one_rank(model, strategy, options):
    module, callback = model(rank=1), GradWatch(report="out", explain="replay", ignore="degenerate_batches", **options)
    settings = (
        {"strategy": strategy(module), "use_distributed_sampler": False}
        if callable(strategy)
        else {"strategy": strategy}
    )
    try:
        fit(module, callback, steps=12, devices=2, **settings)
    except GradWatchError as error:
        return error.findings, None
    return faults(callback), stood_still(module)


@pytest.mark.processes
def test_a_nan_on_one_rank_of_two():
    results = on_two_ranks(on_one_rank, Fragile, "ddp", {"skip_nonfinite": True, "capture": True})
    for (finding,), still in results:
        assert (finding.severity, finding.location.source, still) == ("warning", LINE, [9])
        assert finding.cause.endswith("it began on rank 1")
        assert "out/capture_step9_rank1.pt" in finding.help
    (path,) = Path("out").glob("*.pt")
    assert replay(path, Fragile(rank=0))[0].location.source == LINE


@pytest.mark.processes
@pytest.mark.parametrize(("model", "rank_is_known"), [(Gathering, True), (Reducing, False)])
def test_a_step_with_collectives_is_not_replayed(model, rank_is_known):
    for (finding,), _ in on_two_ranks(on_one_rank, model, "ddp", {"strict": True}):
        assert finding.location is None
        assert "collectives of its own" in finding.help
        assert "capture=True" in finding.help
        assert ("began on rank 1" in finding.cause) == rank_is_known


@NEW
@pytest.mark.processes
@pytest.mark.parametrize("strategy", [sharding.fsdp, sharding.fsdp2])
def test_skipping_and_capturing_under_sharding(strategy):
    for (finding,), still in on_two_ranks(on_one_rank, Fragile, strategy, {"skip_nonfinite": True, "capture": True}):
        assert (finding.severity, still) == ("warning", [9])
        assert "without the weights" in finding.help
    assert torch.load("out/capture_step9_rank1.pt", weights_only=True)["weights"] is None
    assert replay("out/capture_step9_rank1.pt", Fragile())[0].location.source == LINE


def compiled(module, graphs):
    torch.compiler.reset()
    module.forward = torch.compile(module.forward, backend=lambda graph, inputs: graphs.append(graph) or graph)
    return module


class Rounded(Net):
    def forward(self, x):
        return self.head(self.encoder(x).round())


@pytest.mark.parametrize(
    ("model", "source"), [(Cut, ".detach()"), (Rounded, ".round()"), (Fragile, LINE), (Unused, None)]
)
def test_a_compiled_run_gets_its_line_and_stays_the_same(model, source):
    graphs = []
    watch = both(
        lambda: compiled(model(), graphs.append([]) or graphs[-1]), GradWatch(patience=8, explain="replay"), steps=11
    )[2]
    finding = only_fault(watch)
    assert source in finding.location.source if source else "never called" in finding.cause
    assert "torch.compile" not in finding.help
    assert len(graphs[0]) == len(graphs[1])


def test_a_finding_at_the_end_of_a_compiled_fit_gets_its_line():
    assert ".detach()" in only_fault(fit(compiled(Cut(), []), GradWatch(explain="replay"), steps=3)).location.source


def test_a_healthy_compiled_run_replays_nothing(monkeypatch):
    monkeypatch.setattr(TrainerReplayer, "_replay", lambda *args: pytest.fail("it was replayed"))
    assert faults(fit(compiled(DirtyData(), []), GradWatch(explain="replay"), steps=5, max_epochs=6)) == []


@pytest.mark.parametrize(
    "compile_it",
    [lambda module: compiled(module, []), lambda module: torch.compile(module, backend="eager")],
    ids=["method", "whole"],
)
def test_assert_trains_runs_a_compiled_module_eagerly(compile_it):
    class Penalised(Net):
        def training_step(self, batch):
            return super().training_step(batch) + self.head.weight.norm().detach()

    before = frozen((module := Penalised()).state_dict())
    with pytest.raises(AssertionError, match="detached_loss") as caught:
        assert_trains(compile_it(module), steps=3)
    assert "no_grad" not in str(caught.value)
    assert frozen(module.state_dict()) == before


def test_a_nan_that_the_modules_own_hook_makes_is_skipped_and_counted():
    class Normalising(Net):
        def on_before_optimizer_step(self, optimizer):
            self.head.weight.grad.div_(self.global_step != 10)

    fit(module := Normalising(), GradWatch(skip_nonfinite=True), logger=(logger := MemoryLogger()))
    assert module.head.weight.isfinite().all()
    assert logger.curve("gradwatch/epoch/nonfinite_steps") == {29: 1}
