import pickle
from dataclasses import FrozenInstanceError

import pytest
import pytorch_lightning
import torch
from faulty_models import RateZero, TermRebuilt
from net import Net
from support import QUIET, Cut, MemoryLogger, NanAt, faults, fit, only_fault, trainer_for

from lightning_gradwatch import GradHealthMonitor, GradStatsMonitor, GradWatch, GradWatchError, ParamChangeMonitor


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"strict": "no_grads"}, ValueError, "'no_grads' .did you mean 'no_grad'.*zero_grad"),
        ({"strict": 1}, TypeError, "strict must be True, False, 'warning' or check names, got 1"),
        ({"ignore": [3]}, TypeError, "ignore must be a string or a sequence of strings, got int 3"),
        ({"ignore": "nograd:head"}, ValueError, "unknown check 'nograd'"),
        ({"frozen": torch.nn.ReLU()}, TypeError, "frozen must be .* got ReLU"),
        ({"frozen": [""]}, ValueError, "empty string"),
        ({"patience": 0}, ValueError, "patience must be 1 or more, got 0"),
        ({"patience": 2.5}, TypeError, "whole number.*2.5"),
        ({"log_every_n_steps": -1}, ValueError, "log_every_n_steps.*-1"),
        ({"check_every_n_steps": True}, TypeError, "check_every_n_steps.*True"),
        ({"detail": "all"}, ValueError, "'total', 'layer', 'parameter', got 'all'"),
        ({"explain": 1}, TypeError, "True, False, .*'always'.*, got 1"),
        ({"histograms": "yes"}, TypeError, "histograms"),
        ({"report": 3}, TypeError, "report"),
    ],
)
def test_bad_input_fails_at_construction(options, error, says):
    with pytest.raises(error, match=says):
        GradWatch(**options)


@pytest.mark.parametrize("ignore", ["encoder", "encoder.*", "no_grad", "no_grad:encoder", ["*.weight", "*.bias"]])
def test_ignore(ignore):
    assert fit(Cut(), GradWatch(ignore=ignore, strict=True)).findings == []


def test_ignore_covers_no_more_than_it_names():
    watch = fit(Cut(), GradWatch(ignore=["*.bias", "zero_grad:encoder", "dead_units"]))
    assert only_fault(watch).params == ("encoder.weight",)


@pytest.mark.parametrize("model", [Cut, TermRebuilt])
def test_the_hint_silences_its_finding(model):
    assert fit(model(), GradWatch(ignore=only_fault(fit(model())).accept)).findings == []


def test_odd_characters_in_a_name_are_plain_text():
    module = Net()
    module.extra = torch.nn.ModuleDict({name: torch.nn.Linear(1, 1) for name in ("post code[0]", "post code0")})
    watch = fit(module, GradWatch(ignore="extra.post code[0]"))
    assert only_fault(watch).params == ("extra.post code0.weight", "extra.post code0.bias")


@pytest.mark.parametrize("option", ["ignore", "frozen"])
def test_a_pattern_that_matches_nothing_is_reported(option):
    with pytest.warns(UserWarning, match=f"{option} entry 'encodr' matches nothing.*closest are 'encoder'"):
        fit(Net(), GradWatch(**{option: "encodr"}), steps=1)


@pytest.mark.parametrize(
    ("model", "strict", "stops"),
    [
        (Cut, True, True),
        (Cut, ["zero_grad"], False),
        (TermRebuilt, True, False),
        (TermRebuilt, "warning", True),
        (TermRebuilt, "detached_loss", True),
    ],
)
def test_strict(model, strict, stops):
    logger, watch = MemoryLogger(), GradWatch(strict=strict)
    if not stops:
        assert only_fault(fit(model(), watch))
        return
    with pytest.raises(GradWatchError) as caught:
        fit(model(), watch, logger=logger)
    assert pickle.loads(pickle.dumps(caught.value)).findings == caught.value.findings == faults(watch)
    assert logger.curve(f"gradwatch/flags/{watch.findings[0].check}")[1] > 0


def test_strict_keeps_the_weights_finite():
    module = NanAt(23)
    with pytest.raises(GradWatchError, match="nonfinite_grad"):
        fit(module, GradWatch(strict=True))
    assert all(param.isfinite().all() for param in module.parameters())


def test_a_finding_is_immutable():
    with pytest.raises(FrozenInstanceError):
        only_fault(fit(Cut())).step = 0


def test_quiet(capsys):
    assert only_fault(fit(Cut(), GradWatch(verbose=False)))
    assert capsys.readouterr() == ("", "")


def test_check_every_n_steps_still_finds_a_late_fault():
    from faulty_models import CutLater

    assert 13 < only_fault(fit(CutLater(), GradWatch(check_every_n_steps=5), steps=40)).step < 30


class Both(Cut, RateZero):
    pass


def test_the_focused_monitors_work_alone_and_together():
    expected = {GradStatsMonitor: [], GradHealthMonitor: ["no_grad"], ParamChangeMonitor: ["not_updated"]}
    together = [kind() for kind in expected]
    trainer_for(*together).fit(Both())
    for monitor in together:
        alone = fit(Both(), type(monitor)())
        assert [f.check for f in faults(alone)] == [f.check for f in faults(monitor)] == expected[type(monitor)]
        assert bool(alone.stats) == (type(monitor) is GradStatsMonitor)


def test_two_callbacks_with_the_same_job_are_refused():
    with pytest.raises(ValueError, match="GradWatch and GradHealthMonitor would both run the gradient checks"):
        trainer_for(GradWatch(), GradHealthMonitor()).fit(Net())


def test_the_other_lightning_package():
    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = Net()

        def training_step(self, batch):
            return (self.inner(batch[0]) * (self.global_step != 5)).abs().sqrt().mean()

        def configure_optimizers(self):
            return self.inner.configure_optimizers()

    watch, module = GradWatch(explain="replay"), Other()
    pytorch_lightning.Trainer(callbacks=watch, max_steps=8, **QUIET).fit(module, module.inner.train_dataloader())
    assert ".sqrt()" in only_fault(watch).location.source


@pytest.mark.parametrize(
    ("monitor", "option", "needed"),
    [
        (GradHealthMonitor, {"frozen": "encoder"}, ParamChangeMonitor),
        (GradStatsMonitor, {"strict": True}, GradHealthMonitor),
        (ParamChangeMonitor, {"histograms": True}, GradStatsMonitor),
        (ParamChangeMonitor, {"skip_nonfinite": True}, GradHealthMonitor),
    ],
)
def test_an_argument_that_no_monitor_can_honour_is_refused(monitor, option, needed):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` has no effect without {needed.__name__}"):
        fit(Net(), monitor(**option), steps=2)
    fit(Net(), monitor(**option), needed(), steps=2)
