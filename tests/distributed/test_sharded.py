import pytest
import sharding
import torch
from faulty_models import NeverStepped
from net import Net
from ranks import on_two_ranks
from sharding import NEW
from support import NanAt, faults, trainer_for

from lightning_gradwatch import GradWatch, GradWatchError

STRATEGIES = [
    pytest.param(sharding.fsdp, marks=NEW),
    *(pytest.param(make, marks=NEW) for make in (sharding.fsdp2, sharding.tensor_parallel)),
    *(pytest.param(make, marks=pytest.mark.deepspeed) for make in (sharding.zero1, sharding.zero2, sharding.zero3)),
]


class WithoutSlope(Net):
    def forward(self, x):
        return self.head(self.encoder(x).sign())


class RateZero(Net):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.0)


class MustNotChange(Net):
    frozen = "head"


def nan_at_five():
    return NanAt(5)


def run(make_strategy, *jobs):
    """All ranks get the same batches, so that the gradients are those of a single process."""
    results = []
    for model, options in jobs:
        torch.manual_seed(0)
        module, stopped = model(), False
        watch = GradWatch(strict=True, log_every_n_steps=4, frozen=getattr(model, "frozen", ()))
        spread = (
            {"devices": 2, "strategy": make_strategy(module), "use_distributed_sampler": False} if make_strategy else {}
        )
        try:
            trainer_for(watch, **spread, **options).fit(module)
        except GradWatchError:
            stopped = True
        results.append((watch, stopped))
    return results


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_statistics_are_those_of_a_single_process(strategy, accumulate):
    job = Net, {"steps": 8, "accumulate_grad_batches": accumulate}
    ((single, _),) = run(None, job)
    for ((watch, _),) in on_two_ranks(run, strategy, job):
        assert [finding.check for finding in watch.findings] == ["not_observed"]
        assert list(watch.stats) == list(single.stats)
        for name, stats in single.stats.items():
            # Lightning and DeepSpeed each divide the loss by the number of accumulated batches.
            factor = accumulate if strategy.__name__.startswith("zero") else 1
            sizes = {key: stats[key] / factor for key in ("norm", "rms", "mean", "max_abs")}
            assert dict(watch.stats[name]) == pytest.approx({**stats, **sizes}, rel=1e-3, abs=1e-7)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_faults_stop_every_rank(strategy):
    jobs = [(model, {"steps": 24}) for model in (WithoutSlope, RateZero, nan_at_five, MustNotChange)]
    for results in on_two_ranks(run, strategy, *jobs):
        assert all(stopped for _, stopped in results)
        assert [[finding.check for finding in faults(watch)] for watch, _ in results] == [
            ["zero_grad"],
            ["not_updated"],
            ["nonfinite_grad"],
            ["unexpected_change"],
        ]
        assert faults(results[0][0])[0].params == ("encoder.weight", "encoder.bias")
        assert "scheduler" not in faults(results[1][0])[0].cause


@pytest.mark.parametrize("strategy", STRATEGIES[:3])
def test_an_optimizer_that_never_steps(strategy):
    for ((watch, stopped),) in on_two_ranks(run, strategy, (NeverStepped, {"steps": 24})):
        assert (stopped, [(f.params[0], "never stepped" in f.cause) for f in faults(watch)]) == (
            True,
            [("head.weight", True)],
        )
