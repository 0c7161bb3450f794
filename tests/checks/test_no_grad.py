"""Faults that `no_grad` must find, and look-alikes that it must leave alone."""

import pytest
import torch.nn.functional as F
from net import Net
from support import Cut, Manual, Unused, fit, only_fault
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchError


def test_a_result_that_is_only_logged_is_blamed_where_it_is_computed():
    class OnlyLogged(Net):
        def __init__(self):
            super().__init__()
            self.side = nn.Linear(8, 1)

        def training_step(self, batch):
            extra = F.mse_loss(self.side(batch[0]), batch[1])
            self.log("extra", extra)
            return super().training_step(batch)

    finding = only_fault(fit(OnlyLogged(), steps=8))
    assert "only logged" in finding.cause
    assert finding.location.source.startswith("extra =")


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
