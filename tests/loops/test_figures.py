"""The loss and the norms that `watch` reports are those of the loop, however it is written."""

import json
from pathlib import Path

import pytest
import torch
from net import Net
from support import MemoryLogger, device, faults
from torch import nn

from lightning_gradwatch import GradWatchError, watch

BATCHES = [[part.to(device()) for part in batch] for batch in Net().train_dataloader()]


def curve(name):
    return [point["mean"] for point in json.loads(Path("out/report.json").read_text())["history"][name]]


def total_norm(model):
    return float(torch.cat([param.grad.flatten() for param in model.parameters()]).norm())


def run(backward=torch.Tensor.backward, edit=lambda params: None, steps=25, **options):
    """Returns the watch, and the true losses and norms."""
    model, losses, norms = Net().to(device()), [], []
    optimizer = model.configure_optimizers()
    with watch(model, report="out", **options) as watched:
        for batch in BATCHES[:steps]:
            optimizer.zero_grad()
            losses.append((loss := model.training_step(batch)).item())
            backward(loss)
            norms.append(total_norm(model))
            edit(list(model.parameters()))
            optimizer.step()
    return watched, losses, norms


def overwritten(loss):
    loss.backward()
    loss.detach().fill_(-1)


@pytest.mark.parametrize(
    "backward",
    [
        lambda loss: (-loss).backward(loss.new_tensor(-1.0)),
        lambda loss: torch.autograd.backward([0.1 * loss, 0.9 * loss]),
        lambda loss: [(loss / 2).backward(retain_graph=True) for _ in range(2)],
        overwritten,
    ],
    ids=["signed", "several terms", "accumulated", "overwritten"],
)
def test_the_loss(backward):
    _, losses, _ = run(backward)
    assert curve("loss") == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("factor", [1000, torch.nan])
def test_a_batch_that_the_loop_skips_does_not_count(factor, set_to_none):
    model, losses = Net().to(device()), []
    optimizer = model.configure_optimizers()
    with watch(model, report="out") as watched:
        for number, batch in enumerate(BATCHES):
            optimizer.zero_grad(set_to_none)
            is_skipped = number % 10 == 5
            (loss := model.training_step(batch) * (factor if is_skipped else 1)).backward()
            if not is_skipped:
                losses.append(loss.item())
                optimizer.step()
    assert (curve("loss"), watched.findings) == (pytest.approx(losses), [])


def replaced_by_clamped(params):
    for param in params:
        param.grad = param.grad.clamp(-1e-3, 1e-3)


@pytest.mark.parametrize(
    "clip",
    [
        lambda params: nn.utils.clip_grad_norm_(params, 0.01),
        lambda params: [param.grad.clamp_(-1e-3, 1e-3) for param in params],
        lambda params: [param.grad.data.mul_(0.01) for param in params],
        replaced_by_clamped,
    ],
    ids=["torch's", "in place", "through data", "out of place"],
)
def test_norms_statistics_and_histograms_are_from_before_any_clipping(clip):
    watched, _, norms = run(edit=clip, logger=(logger := MemoryLogger()), log_every_n_steps=5, histograms=True)
    assert curve("grad_norm") == pytest.approx(norms, rel=1e-5)
    assert logger.curve("gradwatch/grad_norm") == pytest.approx({step: norms[step] for step in (0, 4, 9, 14, 19, 24)})
    assert watched.stats["head.weight"].max_abs > 0.01


def test_gradients_that_are_merged_from_several_passes_are_read_at_the_update():
    model, norms = Net().to(device()), []
    optimizer = model.configure_optimizers()
    with watch(model, report="out"):
        for batch in BATCHES[:10]:
            tasks = []
            for weight in (1.0, 0.01):
                optimizer.zero_grad()
                (weight * model.training_step(batch)).backward()
                tasks.append([param.grad for param in model.parameters()])
            for param, first, second in zip(model.parameters(), *tasks, strict=True):
                param.grad = first + second
            norms.append(total_norm(model))
            optimizer.step()
    assert curve("grad_norm") == pytest.approx(norms, rel=1e-5)


def test_strict_sees_a_nan_that_the_loop_writes_into_a_gradient():
    edited = []

    def spoil(params):
        edited[:] = [params, *edited]
        params[-1].grad.mul_(torch.nan if len(edited) == 12 else 1)

    with pytest.raises(GradWatchError, match="nonfinite_grad"):
        run(edit=spoil, strict=True)
    assert all(param.isfinite().all() for param in edited[0])


@pytest.mark.parametrize(
    ("edit", "is_reported"),
    [
        (lambda params: [param.grad.norm() for param in params], True),
        (lambda params: [param.grad.div_(4) for param in params], True),
        (lambda params: nn.utils.clip_grad_norm_(params, 0.01), False),
        (lambda params: nn.utils.clip_grad_norm_(params, 20), False),
    ],
    ids=["reads", "averages", "always clips", "clips only the spike"],
)
def test_only_a_loop_that_clips_gets_the_higher_threshold(edit, is_reported):
    factors = iter([1] * 35 + [700] + [1] * 4)
    watched, *_ = run(lambda loss: (loss * next(factors)).backward(), edit, steps=40)
    assert [finding.check for finding in faults(watched)] == ["exploding_grad"] * is_reported


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("is_a_module", [True, False])
def test_the_update_ratio_of_an_embedding(is_a_module, kind, dtype):
    table = nn.Embedding(30_000, 64, dtype=dtype)
    model = table if is_a_module else nn.ParameterDict({"weight": table.weight})
    optimizer, before = kind(model.parameters(), lr=0.1), table.weight.detach().float().clone()
    with watch(model, optimizer) as watched:
        table(torch.randint(30_000, (256,))).float().add(1).square().sum().backward()
        optimizer.step()
    true = ((table.weight.float() - before).norm() / before.norm()).item()
    assert watched.stats["weight"].update_ratio == pytest.approx(true, rel=0.05)
