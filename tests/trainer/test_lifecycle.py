import copy
import pickle
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from net import Net
from support import Cut, Manual, Unused, faults, fit, only_fault, trainer_for

from lightning_gradwatch import GradWatch, GradWatchError

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1.ckpt"


def save(module, watch=None, steps=10):
    trainer = trainer_for(watch := watch or GradWatch(), steps=steps)
    trainer.fit(module)
    trainer.save_checkpoint("saved.ckpt")
    return watch


def resume(module, watch=None, path="saved.ckpt", steps=10, epochs=2):
    trainer_for(watch := watch or GradWatch(), steps=steps, max_epochs=epochs).fit(module, ckpt_path=path)
    return watch


def test_a_checkpoint_loads_without_this_package():
    save(Cut())
    code = "import sys, torch; sys.modules['lightning_gradwatch'] = None;"
    code += "print(torch.load('saved.ckpt', weights_only=True))"
    assert (
        "'format': 2" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def test_resuming_repeats_no_finding(capsys):
    earlier = save(Cut()).findings
    assert resume(Cut()).findings == earlier
    assert capsys.readouterr().err.count("cause:") == 1


def test_resuming_continues_a_streak():
    fit(Unused(), GradWatch(patience=15), Saver(), steps=10)
    assert only_fault(resume(Unused(), GradWatch(patience=15))).step == 14


class Saver(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint("saved.ckpt")


def test_strict_mode_after_resuming_stops_only_if_the_fault_is_still_there():
    save(Cut())
    with pytest.raises(GradWatchError):
        resume(Cut(), GradWatch(strict=True))
    assert only_fault(resume(Net(), GradWatch(strict=True))).resolved_at == 10


def test_a_checkpoint_of_format_1():
    watch = resume(Cut(), path=FORMAT_1)
    finding = only_fault(watch)
    assert (finding.check, finding.step, finding.params) == ("no_grad", 1, ("encoder.weight", "encoder.bias"))
    assert (finding.location.path, finding.resolved_at) == ("model.py", None)
    assert watch.state_dict()["history"]["steps"] == [20] * 4


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"format": 3}, "has format 3"),
        ({"sizes": [1, 2, 3, 4]}, "different model"),
        ({"history": {"steps": [1]}}, "damaged"),
        ({"findings": [{"check": None}]}, "damaged"),
        ({"tracks": "x"}, "damaged"),
    ],
)
def test_state_that_cannot_be_used_gives_a_warning_and_a_fresh_start(change, says):
    checkpoint = torch.load(FORMAT_1, weights_only=True)
    checkpoint["callbacks"]["GradWatch"].update(change)
    torch.save(checkpoint, "saved.ckpt")
    with pytest.warns(UserWarning, match=f"starts afresh.*{says}"):
        assert only_fault(resume(Cut())).step == 11


def test_a_second_fit_starts_afresh_unless_it_continues_the_first():
    watch, module = GradWatch(), Cut()
    trainer = trainer_for(watch, steps=5)
    trainer.fit(module)
    trainer.fit(module)  # nothing is left to do
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module)
    assert only_fault(watch).step == 1
    assert fit(Net(), watch).findings == []


def test_tuner():
    class Tunable(Cut):
        lr = 0.01

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=self.lr)

    watch, module = GradWatch(), Tunable()
    trainer = trainer_for(watch)
    Tuner(trainer).lr_find(module, num_training=25, update_attr=False)
    assert watch.findings == []
    trainer.fit(module)
    assert only_fault(watch).check == "no_grad"


@pytest.mark.parametrize("mode", ["fast_dev_run", "barebones"])
def test_reduced_trainers(mode):
    watch = GradWatch()
    L.Trainer(callbacks=[watch], accelerator="cpu", max_steps=3, **{mode: True}).fit(Cut())
    assert "detach" in only_fault(watch).location.source
    assert not list(Path().rglob("report.*"))


def test_validating_and_testing_are_left_alone():
    module, watch = Net(), GradWatch()
    module.test_step = lambda batch: None
    trainer_for(watch).test(module, module.train_dataloader(), verbose=False)
    assert (watch.findings, dict(watch.stats)) == ([], {})


class Copying(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx in (1, 5):  # a traced step and an ordinary one
            for clone in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
                assert clone(module).head.weight.equal(module.head.weight)
                assert clone(trainer.callbacks[1]).findings == trainer.callbacks[1].findings


@pytest.mark.parametrize("model", [Cut, Manual])
def test_pickling_and_copying(model):
    watch = GradWatch()
    trainer = pickle.loads(pickle.dumps(trainer_for(Copying(), watch, steps=8)))
    trainer.fit(model())
    watch = trainer.callbacks[1]
    assert len(faults(watch)) == (model is Cut)
    for clone in (copy.deepcopy(watch), pickle.loads(pickle.dumps(trainer)).callbacks[1]):
        assert (clone.findings, clone.stats["head.weight"]) == (watch.findings, watch.stats["head.weight"])


def test_testing_an_earlier_checkpoint_keeps_what_the_fit_found():
    class Tested(Net):
        def training_step(self, batch):
            return super().training_step(batch) * (torch.nan if self.global_step == 9 else 1)

        def test_step(self, batch): ...

    saver = L.pytorch.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    trainer = trainer_for(callback := GradWatch(), saver, steps=4, max_epochs=3, enable_checkpointing=True)
    trainer.fit(module := Tested())
    trainer.test(module, module.train_dataloader(), ckpt_path="epoch=0.ckpt", verbose=False)
    assert [finding.check for finding in callback.findings] == ["nonfinite_grad"]
    if L.__version__.startswith("2.2."):
        pytest.skip("the rest needs a Lightning that restores callbacks for `test` too")
    # A callback that has seen no fit shows what each checkpoint holds.
    trainer = trainer_for(callback := GradWatch())
    for epoch, count in ((2, 1), (0, 0)):
        trainer.test(module, module.train_dataloader(), ckpt_path=f"epoch={epoch}.ckpt", verbose=False)
        assert len(callback.findings) == count
