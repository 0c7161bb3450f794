"""Two ways to stop a silent fault in CI. Run with `pytest strict_in_ci.py`."""

import lightning as L
import pytest
from digits import Classifier, Detached, loader

from lightning_gradwatch import GradWatch, GradWatchError
from lightning_gradwatch.testing import assert_trains


def test_the_model_trains():
    assert_trains(Classifier(), loader(), steps=20)


def test_strict_mode_stops_a_faulty_run(tmp_path):
    trainer = L.Trainer(max_steps=100, devices=1, default_root_dir=tmp_path, callbacks=[GradWatch(strict=True)])
    with pytest.raises(GradWatchError, match="encoder gets no gradient"):
        trainer.fit(Detached())
    assert trainer.global_step < 5
