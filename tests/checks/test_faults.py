"""Each fault in `faulty_models.py` is found, explained and located, and the run stays the same."""

import inspect

import pytest
import torch
from faulty_models import FAULTS
from support import Cut, check_snapshot, digest, faults, fit, only_fault, trainer_for

from lightning_gradwatch import GradWatch


@pytest.mark.parametrize(
    ("model", "check", "subject", "says", "onset", "options"), FAULTS, ids=[f[0].__name__ for f in FAULTS]
)
def test_fault_is_explained(model, check, subject, says, onset, options, request):
    options = {"steps": 40, **options}
    trainer_for(**options).fit(plain := model())
    unwatched = digest(plain)
    torch.manual_seed(0)
    watch = fit(watched := model(), GradWatch(explain="replay" if check == "nonfinite_grad" else True), **options)

    assert digest(watched) == unwatched
    assert len(faults(watch)) <= 2
    finding = next((f for f in faults(watch) if f.check == check), None)
    assert finding, "\n".join(map(str, watch.findings))
    assert not subject or any(name.startswith(subject) for name in finding.params)
    assert says in finding.cause
    assert onset is None or onset <= finding.step <= onset + 5
    lines, first = inspect.getsourcelines(model)
    marked = [first + at for at, line in enumerate(lines) if line.rstrip().endswith("# here")]
    assert ([finding.location.line] if finding.location else []) == marked
    check_snapshot(watch, request)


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
