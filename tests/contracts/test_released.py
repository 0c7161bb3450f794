"""What programs and stored files may rely on, as it was released. Entries may be added, and never removed."""

import dataclasses
import inspect
import json
import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from model import Troubled
from model_0_2_0 import Root, Skipping
from model_0_3_0 import Validating
from net import Net
from support import MemoryLogger, faults, fit, trainer_for
from waiting_0_2_0 import Waiting

import lightning_gradwatch as package
from lightning_gradwatch import Finding, GradWatch
from lightning_gradwatch.engine.upgrade import RENAMED_COLUMNS
from lightning_gradwatch.testing import assert_trains

FIXTURES = Path(__file__).parents[1] / "fixtures"
CALLBACK = (
    "*, strict=False, ignore=(), frozen=(), patience=100, log_every_n_steps=None, check_every_n_steps=1, "
    "detail='layer', histograms=False, explain=True, report=True, verbose=True"
)
SIGNATURES = {
    **dict.fromkeys(("GradWatch", "GradStatsMonitor", "GradHealthMonitor", "ParamChangeMonitor"), CALLBACK),
    "Description": "rows, remark=''",
    "Finding": "check, severity, params, step, message, cause, help, location=None, user_location=None, "
    "resolved_at=None, accept=()",
    "GradWatchError": "findings",
    "Location": "path, line, function='', source=''",
    "Stats": "norm, rms, mean, max_abs, zero_fraction, weight_norm, update_ratio",
    "describe": "subject",
    "watch": "model, optimizer",
}
CHECKS = {
    "GradHealthMonitor": "no_grad zero_grad nonfinite_grad grad_erased stale_grad detached_loss vanishing_grad "
    "exploding_grad dead_units",
    "ParamChangeMonitor": "not_optimized not_updated unexpected_change unregistered rank_mismatch",
}
STATISTICS = "grad_norm grad_rms grad_mean grad_max_abs grad_zero_fraction weight_norm update_ratio"


def signature(subject):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(subject).parameters.values()]
    if isinstance(subject, type) and issubclass(subject, Callback):  # None stands for a shared option or the default
        in_force = subject()._options.settings
        parameters = [p.replace(default=in_force[p.name].value) if p.default is None else p for p in parameters]
    return str(inspect.Signature(parameters))[1:-1]


def test_names():
    assert {*SIGNATURES, "Severity"} <= set(package.__all__)
    assert [severity.value for severity in package.Severity] == ["note", "warning", "error"]


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    assert signature(getattr(package, name)).startswith(SIGNATURES[name])


def test_the_signature_of_assert_trains():
    assert signature(assert_trains) == "module, dataloader=None, *, steps=20, trainer_options=None, **options"


@pytest.mark.parametrize("monitor", CHECKS)
def test_check_names_and_their_monitors(monitor):
    names, logger = CHECKS[monitor].split(), MemoryLogger()
    callback = getattr(package, monitor)(strict=[*names, "not_observed", "internal_error"], report=False)
    fit(Net(), callback, logger=logger, steps=2)
    assert {f"gradwatch/flags/{name}" for name in names} <= logger.keys()


def test_logged_keys():
    fit(Net(), GradWatch(detail="parameter", report=False), logger=(logger := MemoryLogger()), steps=2)
    patterns = ("{}", "layers/{}/encoder", "params/{}/head.weight")
    keys = [pattern.format(statistic) for pattern in patterns for statistic in STATISTICS.split()]
    keys += ["errors", "warnings", "epoch/nonfinite_steps", *(f"epoch/grad_norm_{x}" for x in ("mean", "min", "max"))]
    assert {f"gradwatch/{key}" for key in keys} <= logger.keys()


def without_small_weights(stored):
    """The size of a small tensor's values is read from an old checkpoint, and no longer written."""
    sizes, history = stored["sizes"], stored["history"]
    for key in history:
        if RENAMED_COLUMNS.get(key, key) == "first_weight_rms":
            history[key] = [value if size > 32 else math.nan for size, value in zip(sizes, history[key], strict=True)]
    return stored


def stored_state(path):
    return without_small_weights(torch.load(path, weights_only=True)["callbacks"]["GradWatch"])


def state_on_resuming(model, path, callback):
    class Peeking(model):
        def on_train_start(self):
            self.state = callback.state_dict()

    trainer_for(callback, steps=15, max_epochs=2).fit(module := Peeking(), ckpt_path=path)
    return module.state


def test_a_checkpoint_of_0_1_0_opens_whole():
    stored = stored_state(FIXTURES / "format_1_rich.ckpt")
    findings = list(map(Finding.from_dict, stored["findings"]))
    assert len({finding.check for finding in findings}) == 5
    state = state_on_resuming(Troubled, FIXTURES / "format_1_rich.ckpt", callback := GradWatch(patience=20))
    for key in ("names", "sizes", "tracks", "loss"):
        assert state[key] == stored[key]
    tiny = {
        name: since
        for name, since in zip(stored["names"], stored["history"].pop("tiny_since"), strict=True)
        if since >= 0
    }
    assert state["memory"]["vanishing_grad"]["columns"]["tiny_since"][1] == tiny != {}
    assert json.dumps([state["history"][RENAMED_COLUMNS.get(key, key)] for key in stored["history"]]) == json.dumps(
        list(stored["history"].values())
    )
    # Nothing is repeated, and the vanishing gradient's streak goes on from the checkpoint.
    assert [dataclasses.replace(finding, resolved_at=None) for finding in callback.findings[: len(findings)]] == [
        dataclasses.replace(finding, resolved_at=None) for finding in findings
    ]
    assert [(finding.check, finding.step) for finding in callback.findings[len(findings) :]] == [("vanishing_grad", 19)]


def without_additions(value, stored):
    """Leave out the keys that later releases have added, at every depth."""
    if isinstance(stored, dict):
        return {key: without_additions(value[key], stored[key]) for key in stored}
    return value


@pytest.mark.parametrize("offset", [0.25, 0.5])
def test_a_checkpoint_of_0_2_0_opens_whole(offset):
    stored = stored_state(path := FIXTURES / "0.2.0/last.ckpt")

    class Offset(Skipping):
        def __init__(self):
            super().__init__(offset)

    state = state_on_resuming(Offset, path, callback := GradWatch(skip_nonfinite=True))
    for key in stored.keys() - {"format", "step", "watched_steps", "findings", "history", "memory", "signatures"}:
        assert json.dumps(without_additions(state[key], stored[key])) == json.dumps(stored[key]), key
    assert (state["step"], state["watched_steps"]) == (stored["step"] + 1, stored["watched_steps"] + 1)  # one has begun
    for key in stored["history"].keys() - {"tiny_since"}:
        assert json.dumps(state["history"][RENAMED_COLUMNS.get(key, key)]) == json.dumps(stored["history"][key]), key
    assert [(item["kind"], item["flagged"], item["state"] == "superseded") for item in state["findings"]] == [
        (item["kind"], item["flagged"], item["superseded"]) for item in stored["findings"]
    ]
    assert [kept["first_step"] for kept in state["memory"]["lr_schedule"]["history"].values()] == [0]
    earlier = [Finding.from_dict(item) for item in stored["findings"]]
    assert [dataclasses.replace(finding, resolved_at=None) for finding in callback.findings[: len(earlier)]] == [
        dataclasses.replace(finding, resolved_at=None) for finding in earlier
    ]
    assert any(finding.check == "resume_mismatch" for finding in callback.findings) == (offset != 0.25)


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
def test_a_checkpoint_of_format_2_opens_whole(release):
    stored = stored_state(path := FIXTURES / release / "last.ckpt")
    state = state_on_resuming(Validating, path, callback := GradWatch(skip_nonfinite=True))
    for key in ("names", "sizes", "tracks", "loss", "skipped_steps", "history"):
        assert json.dumps(state[key]) == json.dumps(stored[key]), key
    for key in ("memory", "timeline"):
        assert json.dumps(without_additions(state[key], stored[key])) == json.dumps(stored[key]), key
    earlier = [(item["check"], item["step"], item["message"]) for item in stored["findings"]]
    assert len(earlier) > 4
    assert [(finding.check, finding.step, finding.message) for finding in callback.findings[: len(earlier)]] == earlier


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "0.4.0"])
@pytest.mark.parametrize(
    ("name", "make"), [("capture_step8_rank0.pt", Skipping), ("capture_step3_rank0.pt", lambda: Root(4, 1))]
)
def test_a_capture_replays(release, name, make):
    finding, *_ = package.replay(FIXTURES / release / name, make())
    assert (finding.check, ".sqrt()" in finding.location.source) == ("nonfinite_grad", True)


def shape(value):
    """The keys of a JSON document, at every depth."""
    if isinstance(value, dict):
        return {(key, *below) for key, item in value.items() for below in {(), *shape(item)}}
    return {path for item in value for path in shape(item)} if isinstance(value, list) else set()


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("report_1.json", Troubled),
        ("0.2.0/report.json", Skipping),
        ("0.3.0/report.json", Validating),
        ("0.4.0/report.json", Validating),
    ],
)
def test_a_report_of_schema_1_opens_and_no_field_has_gone(name, model):
    stored = json.loads((FIXTURES / name).read_text())
    for item in stored["findings"]:
        item.pop("state", None)  # the report's own
        assert shape(item) <= shape(again := Finding.from_dict(item).to_dict())
        assert all(again[key] == value for key, value in item.items() if not isinstance(value, dict))
    fit(model(), GradWatch(report=".", skip_nonfinite=True), steps=15)
    for optimizer in stored.get("setup", {}).get("optimizers", ()):
        known = getattr(torch.optim, optimizer["name"])([torch.zeros(1)]).defaults  # an older torch has fewer settings
        optimizer["groups"] = [{key: group[key] for key in group if key in known} for group in optimizer["groups"]]
    assert shape(stored) <= shape(json.loads(Path("report.json").read_text()))


def test_what_0_2_0_was_still_waiting_for_is_reported_on_the_same_step():
    callback = GradWatch(patience=25)
    trainer_for(callback, steps=15, max_epochs=2).fit(Waiting(), ckpt_path=FIXTURES / "0.2.0/waiting.ckpt")
    found = [(finding.check, finding.step, finding.since) for finding in faults(callback)]
    assert found == [("wrong_mode", 16, 14), ("detached_loss", 24, 0)]
