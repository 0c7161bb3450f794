"""`explain="replay"` leaves the module as it is, keeps little alive, and gives a true line or none."""

import collections
import copy
import dataclasses
import itertools
import queue
import random
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import support
import torch
import torchmetrics
from net import Net
from support import MemoryLogger, NanAt, only_fault, run_script, scripted, trainer_for
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_gradwatch import GradWatch


def fit(module, watch=None, **options):
    return support.fit(module, watch or GradWatch(explain="replay"), **options)


def both(make, **options):
    return support.both(make, GradWatch(explain="replay"), **options)


class Helper:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0

    def bump(self):
        self.count += 1
        return self.count


@dataclasses.dataclass
class Totals:
    seen: torch.Tensor


def bump_through_numpy(tensor):
    tensor.numpy()[0] += 1
    return tensor[0].item()


# What the module holds, and how the step advances it. The value that this returns shows any further advance.
STATES = {
    "numpy generator": (lambda: np.random.default_rng(0), lambda rng: rng.random()),
    "numpy random state": (lambda: np.random.RandomState(0), lambda rng: rng.rand()),
    "python generator": (lambda: random.Random(0), lambda rng: rng.random()),
    "torch generator": (lambda: torch.Generator().manual_seed(0), lambda rng: torch.rand(1, generator=rng).item()),
    "global generators": (lambda: (random.seed(0), np.random.seed(0)), lambda _: (random.random(), np.random.rand())),
    "array": (lambda: np.zeros(1), lambda array: np.add(array, 1, out=array).item()),
    "helper": (Helper, Helper.bump),
    "bound method": (lambda: Helper().bump, lambda bump: bump()),
    "metric collection": (
        lambda: torchmetrics.MetricCollection([torchmetrics.SumMetric()]),
        lambda metrics: (metrics.update(1.0), metrics.compute()["SumMetric"].item())[1],
    ),
    "torchscript": (
        lambda: scripted(nn.BatchNorm1d(2, affine=False)),
        lambda norm: (norm(torch.eye(2).to(norm.running_mean)), norm.running_mean.sum().item())[1],
    ),
    "iterator": (itertools.count, next),
    "deep containers": (
        lambda: [{"a": [(collections.defaultdict(collections.deque),)]}],
        lambda held: held[0]["a"][0][0]["b"].append(1) or len(held[0]["a"][0][0]["b"]),
    ),
    "tensor in a dataclass": (lambda: Totals(torch.zeros(1)), lambda totals: totals.seen.add_(1).item()),
    "view of a large tensor": (lambda: torch.zeros(1 << 22), lambda big: big[5:9].add_(1).sum().item()),
    "tensor through numpy": (lambda: torch.zeros(4), bump_through_numpy),
    "late average": (
        lambda: [nn.Linear(2, 2).requires_grad_(False)],
        lambda held: held[0].weight.data.mul_(0.9).sum().item(),
    ),
    "batch norm": (
        lambda: nn.BatchNorm1d(2, affine=False),
        lambda norm: (norm(torch.eye(2).to(norm.running_mean)), norm.running_mean.sum().item())[1],
    ),
    "metric": (torchmetrics.SumMetric, lambda metric: (metric(1.0), metric.compute().item())[1]),
}


def stateful(make, advance):
    class Stateful(NanAt):
        def __init__(self):
            super().__init__(5)
            self.held = make()
            self.calls = []

        def training_step(self, batch):
            self.calls.append(advance(self.held))
            return super().training_step(batch)

        def on_train_end(self):
            self.history = list(self.calls)

    return Stateful


@pytest.mark.parametrize("name", STATES)
def test_state_is_left_alone_and_the_line_is_found(name):
    plain, watched, callback = both(stateful(*STATES[name]), steps=8)
    assert watched.history == plain.history
    assert ".sqrt()" in only_fault(callback).location.source


def filled_queue():
    waiting = queue.Queue()
    for number in range(8):
        waiting.put(number)
    return waiting


@pytest.mark.parametrize(
    ("make", "advance"),
    [
        (lambda: (number for number in range(99)), next),
        (lambda: Path("log").open("w"), lambda file: (file.write("x"), file.tell())),  # noqa: SIM115
        (filled_queue, lambda waiting: waiting.get()),
    ],
)
def test_what_cannot_be_copied_costs_the_line_and_nothing_else(make, advance):
    plain, watched, callback = both(stateful(make, advance), steps=8)
    assert watched.history == plain.history
    assert only_fault(callback).location is None
    assert "`copy.deepcopy` of the module or the batch fails" in only_fault(callback).help


def test_logging_and_the_trainer_are_left_alone():
    class Meddling(NanAt):
        def training_step(self, batch):
            self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
            self.logger.log_metrics({"direct": 1}, self.global_step)
            self.optimizers().param_groups[0]["lr"] *= 0.5
            self.trainer.visits = getattr(self.trainer, "visits", 0) + 1
            return super().training_step(batch)

    module, logger = Meddling(5), MemoryLogger()
    assert only_fault(fit(module, steps=8, logger=logger)).location
    assert sum("direct" in row for _, row in logger.rows) == logger.curve("batches")[7] == module.trainer.visits == 8
    assert module.trainer.optimizers[0].param_groups[0]["lr"] == 1e-2 / 2**8


def test_the_real_gradients_and_version_counters_are_untouched():
    class Checking(NanAt):
        def on_before_optimizer_step(self, optimizer):
            self.before = [(p.grad, p.grad.clone(), p._version) for p in self.parameters()]

        def configure_optimizers(self):
            module = self

            class Idle(torch.optim.SGD):
                def step(self, closure):
                    closure()
                    for param, (grad, values, version) in zip(module.parameters(), module.before, strict=True):
                        assert (param.grad is grad, param._version) == (True, version)
                        torch.testing.assert_close(grad, values, rtol=0, atol=0, equal_nan=True)

            return Idle(self.parameters(), lr=0.1)

    assert only_fault(fit(Checking(5), GradWatch(ignore="not_updated", explain="replay"), steps=7)).location


@pytest.mark.not_simulated("GRU")
@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_with_unusual_state(reentrant):
    class Unusual(NanAt):
        def __init__(self):
            super().__init__(5)
            self.rnn, self.drop = nn.GRU(8, 8), nn.Dropout(0.3)
            self.normed = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
            self.hooked = 0
            self.normed.register_forward_hook(self.count)

        def count(self, *arguments):
            self.hooked += 1

        def forward(self, x):
            return super().forward(checkpoint(self.drop, self.rnn(self.normed(x)[None])[0][0], use_reentrant=reentrant))

    plain, watched, callback = both(Unusual, steps=7)
    assert watched.hooked == plain.hooked
    assert ".sqrt()" in only_fault(callback).location.source


def rebind(batch):
    batch[0] = batch[0].log()


@pytest.mark.parametrize("change", [lambda batch: batch[0].log_(), lambda batch: batch[0].data.log_(), rebind])
def test_a_batch_that_the_step_changes_is_not_blamed(change):
    class Changing(NanAt):
        def training_step(self, batch):
            change(batch)
            return super().training_step(batch)

        def train_dataloader(self):
            return DataLoader([[torch.rand(4, 8) + 0.1, torch.rand(4, 1)] for _ in range(8)], batch_size=None)

    finding = only_fault(both(lambda: Changing(5))[2])
    assert finding.location is None
    assert "changes its batch" in finding.help


def test_a_change_that_is_the_same_twice_keeps_the_line():
    class Clamping(NanAt):
        def training_step(self, batch):
            batch[0].clamp_(-1, 1)
            return super().training_step(batch)

    assert ".sqrt()" in only_fault(fit(Clamping(5), steps=7)).location.source


@pytest.mark.parametrize("kept_as", [torch.Tensor.detach, torch.Tensor.item])
def test_state_that_the_bad_step_has_spoiled_is_not_blamed(kept_as):
    class Balanced(Net):
        average = kept_as(torch.ones(()))

        def training_step(self, batch):
            weighted = super().training_step(batch) / self.average
            loss = weighted + (self(batch[0]).sum() * 0 + (1 if self.global_step != 5 else -1)).sqrt()
            self.average = 0.9 * self.average + 0.1 * kept_as(loss)
            return loss

    finding = only_fault(fit(Balanced(), steps=7))
    assert finding.location is None or ".sqrt()" in finding.location.source


def test_labels_that_the_step_pops_are_there_for_the_replay():
    class Popping(NanAt):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return dict(zip("xy", batch, strict=True))

        def training_step(self, batch):
            return super().training_step([batch["x"], batch.pop("y")])

    assert ".sqrt()" in only_fault(fit(Popping(5), steps=7)).location.source


def test_a_batch_that_refers_to_itself_is_measured_in_bounded_time():
    class Linked(Net):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            nodes = []
            nodes += [types.SimpleNamespace(all=nodes) for _ in range(3000)]
            return [*batch, types.SimpleNamespace(nodes=nodes)]

        def training_step(self, batch):
            return super().training_step(batch[:2])

    assert fit(Linked(), steps=4, accumulate_grad_batches=2).findings == []


class Counting(Net):
    most = 0

    def __init__(self, width, bad_batch=-1):
        super().__init__()
        self.alive, self.width, self.bad_batch = [], width, bad_batch

    def training_step(self, batch, batch_idx):
        self.alive = [*(ref for ref in self.alive if ref() is not None), weakref.ref(batch)]
        self.most = max(self.most, len(self.alive))
        return (self(batch[:, :8].clone()) * (batch_idx != self.bad_batch)).abs().sqrt().mean()

    def train_dataloader(self):
        return DataLoader(range(48), batch_size=None, collate_fn=lambda _: torch.ones(8, self.width))


def test_large_batches_are_not_kept_under_accumulation():
    plain, watched, _ = both(lambda: Counting(1 << 21), accumulate_grad_batches=4, steps=8)
    assert watched.most <= plain.most


@pytest.mark.parametrize(("width", "bad_batch", "found"), [(8, 25, True), (1 << 21, 35, True), (1 << 21, 25, False)])
def test_a_nan_under_accumulation(width, bad_batch, found):
    finding = only_fault(fit(Counting(width, bad_batch), accumulate_grad_batches=12, steps=36))
    assert ".sqrt()" in finding.location.source if found else "was not kept" in finding.help


@pytest.mark.processes
def test_strict_mode_stops_a_nan_although_the_replay_runs_out_of_memory():
    code = """
        import resource
        from support import *
        from lightning_gradwatch import GradWatchError

        class Queue(NanAt):
            def on_train_start(self):
                self.queue = torch.zeros(50 << 20)

            def on_train_batch_start(self, batch, batch_idx):
                size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (size + (100 << 20), -1))

            def training_step(self, batch):
                self.queue[0] = 1
                return super().training_step(batch)

        try:
            fit(module := Queue(5), GradWatch(strict=True, explain="replay"))
        except GradWatchError as error:
            print("intact:", bool(module.head.weight.isfinite().all()), error.findings[0].help)
    """
    if not Path("/proc/self/statm").exists():
        pytest.skip("needs Linux")
    printed = run_script(code)
    assert "intact: True" in printed
    assert "it raised RuntimeError" in printed


def test_a_copy_of_a_module_that_was_explained_is_an_ordinary_one():
    trainer_for(GradWatch(explain="replay"), steps=7).fit(module := NanAt(5))
    assert type(copy.deepcopy(module)) is NanAt
    assert "log" not in vars(module)


def test_metrics_buffers_and_logged_values_count_each_batch_once():
    class Stateful(NanAt):
        def __init__(self):
            super().__init__(9)
            self.norm, self.seen, self.calls = torch.nn.BatchNorm1d(8), torchmetrics.SumMetric(), []

        def training_step(self, batch):
            self.calls.append(torch.rand(()).item())
            self.seen.update(1.0)
            self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
            self.logger.log_metrics({"direct": 1}, self.global_step)
            return super().training_step([self.norm(batch[0]), batch[1]])

    module, logger = Stateful(), MemoryLogger()
    assert only_fault(fit(module, steps=12, logger=logger)).location
    assert len(module.calls) == module.seen.compute() == module.norm.num_batches_tracked == 12
    assert sum("direct" in row for _, row in logger.rows) == logger.curve("batches")[11] == 12
