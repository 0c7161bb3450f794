import inspect

import pytest
import torch
from faulty_models import FAULTS
from net import Net
from support import Cut, Manual, Unused, check_snapshot, digest, faults, fit, only_fault, trainer_for

from lightning_gradwatch import GradWatch, GradWatchError


@pytest.mark.parametrize(
    ("model", "check", "subject", "says", "onset", "options"), FAULTS, ids=[f[0].__name__ for f in FAULTS]
)
def test_fault_is_explained(model, check, subject, says, onset, options, snapshot):
    options = {"steps": 40, **options}
    trainer_for(**options).fit(plain := model())
    unwatched = digest(plain)
    torch.manual_seed(0)
    watch = fit(watched := model(), GradWatch(explain="replay" if check == "nonfinite_grad" else True), **options)

    assert digest(watched) == unwatched
    check_snapshot(watch, snapshot)
    assert len(faults(watch)) <= 2
    finding = next((f for f in faults(watch) if f.check == check), None)
    assert finding, "\n".join(map(str, watch.findings))
    assert not subject or any(name.startswith(subject) for name in finding.params)
    assert says in finding.cause
    assert onset is None or onset <= finding.step <= onset + 5
    lines, first = inspect.getsourcelines(model)
    marked = [first + at for at, line in enumerate(lines) if line.rstrip().endswith("# here")]
    assert ([finding.location.line] if finding.location else []) == marked


def test_the_rendered_finding(capsys):
    finding = only_fault(fit(Cut()))
    line = finding.location.line
    assert str(finding).replace(finding.location.short, "FILE") == (
        "error[no_grad]: encoder gets no gradient (2 tensors, 90% of the model)\n"
        "  --> FILE in forward\n"
        f"  {line:>3} | return self.head(self.encoder(x).detach())\n"
        "  cause: encoder is used, but `detach` cuts the result from the graph\n"
        "  help: remove `.detach()`, or freeze encoder with `requires_grad_(False)` if it should not learn\n"
        '  to accept this: GradWatch(ignore=["no_grad:encoder"])'
    )
    assert capsys.readouterr().err.count(str(finding)) == 1


@pytest.mark.parametrize("base", [Net, Manual])
def test_a_loss_without_a_graph_is_explained_before_torch_fails(base):
    class Graphless(base):
        def forward(self, x):
            return super().forward(x).detach()

    watch = GradWatch()
    with pytest.raises(RuntimeError, match="does not require grad"):
        fit(Graphless(), watch)
    assert "no graph" in only_fault(watch).message
    assert only_fault(watch).location.source == "return super().forward(x).detach()"


def test_a_line_in_a_library_comes_with_the_users_line(tmp_path, monkeypatch):
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "some_library.py").write_text("def features(h):\n    return h.detach()\n")
    monkeypatch.syspath_prepend(library)
    import some_library

    class User(Net):
        def forward(self, x):
            return self.head(some_library.features(self.encoder(x)))

    finding = only_fault(fit(User()))
    assert (finding.location.short, finding.user_location.path) == ("some_library.py:2", __file__)
    assert "called from" in str(finding)


def test_an_unproven_absence_is_a_note_and_then_an_error():
    note, error = fit(Unused(), GradWatch(patience=12)).findings
    assert (note.severity, note.step, error.severity, error.step) == ("note", 3, "error", 11)


def test_a_short_fit_reports_only_what_never_had_a_gradient():
    with pytest.raises(GradWatchError, match="for 3 steps"):
        fit(Unused(), GradWatch(strict=True), steps=3)


def test_a_finding_is_resolved_and_reopened_but_not_repeated(capsys):
    class OnAndOff(Net):
        def forward(self, x):
            h = self.encoder(x)
            return self.head(h if 8 <= self.global_step < self.relapse else h.detach())

    OnAndOff.relapse = 100
    assert only_fault(fit(OnAndOff())).resolved_at == 8
    OnAndOff.relapse = 12
    assert only_fault(fit(OnAndOff(), steps=40)).resolved_at is None
    assert capsys.readouterr().err.count("cause:") == 2


def test_a_line_needs_explain():
    finding = only_fault(fit(Cut(), GradWatch(explain=False)))
    assert finding.location is None
    assert "explain=True" in finding.help


@pytest.mark.parametrize("explain", [True, "always"])
def test_a_loop_that_cannot_be_replayed_says_how_to_get_the_line(explain):
    class Spoiled(Manual):
        def loss(self, batch):
            return (super().loss(batch) * (self.global_step != 9)).sqrt()

    finding = only_fault(fit(Spoiled(), GradWatch(explain=explain)))
    assert (finding.check, finding.step) == ("nonfinite_grad", 9)
    assert ".sqrt()" in finding.location.source if explain == "always" else 'explain="always"' in finding.help


class WithBatchNorm(Net):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(8).requires_grad_(False)

    def forward(self, x):
        return super().forward(self.norm(x))


def test_frozen_batch_norm_statistics_are_a_note_unless_listed():
    assert [(f.check, f.severity) for f in fit(WithBatchNorm()).findings] == [("unexpected_change", "note")]
    assert "norm.running_var" in only_fault(fit(WithBatchNorm(), GradWatch(frozen="norm"))).params
    module = WithBatchNorm()
    module.norm.eval()
    assert fit(module, GradWatch(frozen="norm")).findings == []


def test_frozen_forbids_training():
    assert only_fault(fit(Net(), GradWatch(frozen="*.bias"))).params == ("encoder.bias", "head.bias")


@pytest.mark.parametrize("patience", [6, 30])
def test_a_term_that_passes_back_zeros_waits_for_patience(patience):
    class Saturated(Net):
        def training_step(self, batch):
            return super().training_step(batch) + (self.head.weight + 500).sigmoid().sum()

    assert only_fault(fit(Saturated(), GradWatch(patience=patience), steps=40)).step == patience - 1
