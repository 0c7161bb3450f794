import lightning as L
import pytest
import pytorch_lightning
from support import QUIET, Cut, fit, trainer_for

from lightning_gradwatch import GradStatsMonitor, GradWatch, GradWatchError


@pytest.mark.parametrize("package", [L, pytorch_lightning])
@pytest.mark.parametrize(
    ("value", "attached"), [(None, 0), ("0", 0), ("", 0), ("No", 0), ("yes", 1), ("1", 1), ("strict", 1)]
)
def test_the_variable_attaches_the_callback(package, value, attached, monkeypatch):
    if value is not None:
        monkeypatch.setenv("GRADWATCH", value)
    assert sum(isinstance(callback, GradWatch) for callback in package.Trainer(**QUIET).callbacks) == attached


def test_strict(monkeypatch):
    monkeypatch.setenv("GRADWATCH", "strict")
    with pytest.raises(GradWatchError):
        trainer_for().fit(Cut())


@pytest.mark.parametrize("own", [GradWatch, GradStatsMonitor])
def test_a_callback_in_the_script_wins(own, monkeypatch):
    monkeypatch.setenv("GRADWATCH", "strict")
    assert fit(Cut(), own()).stats


def test_an_unknown_value(monkeypatch):
    monkeypatch.setenv("GRADWATCH", "stirct")
    with pytest.raises(ValueError, match=r"GRADWATCH must be 1 .* got 'stirct'"):
        trainer_for()
