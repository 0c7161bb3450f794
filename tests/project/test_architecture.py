"""The boundaries that docs/architecture.md promises, beyond those of the imports, which `make lint` holds."""

import ast
import dataclasses
import pickle
import re
import sys
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import pytest
from faulty_models import FAULTS
from healthy_models import Teacher
from net import Net
from support import fit
from torch_calls import ORDINARY, added_calls

import lightning_gradwatch
from lightning_gradwatch import GradHealthMonitor, GradStatsMonitor, GradWatch, ParamChangeMonitor
from lightning_gradwatch.record.facts import Fact
from lightning_gradwatch.record.params import Params
from lightning_gradwatch.registry import CHECKS, NotObserved

PACKAGE = Path(lightning_gradwatch.__file__).parent
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def test_only_the_checks_know_their_names():
    names = {check.name for check in CHECKS} - {"unregistered", "zero_grad"}  # a field, and a torch function
    found = {
        path.name
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in names and path.parts[0] != "checks"
    }
    assert found == {"precedence.py", "upgrade.py"}, "only the table of roots and the old formats may name one"


def test_every_package_that_is_imported_is_declared():
    imported = {
        name.partition(".")[0]
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0)
        for name in ([node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names])
    }
    declared = {re.match(r"\w+", line)[0] for line in metadata.requires("lightning-gradwatch")}
    assert imported - sys.stdlib_module_names - declared <= {"PIL", "tomllib"}, "from pillow, and Python 3.11"


@pytest.mark.parametrize(
    ("monitor", "spared"),
    [
        (GradStatsMonitor, set(Fact) - {Fact.GRADIENTS, Fact.STATISTICS, Fact.WEIGHT_CHANGES}),
        (GradHealthMonitor, {Fact.STATISTICS, Fact.OUTSIDE_WRITES, Fact.UNREGISTERED, Fact.RANK_DIFFERENCES}),
        (ParamChangeMonitor, {Fact.STATISTICS, Fact.IDLE_UNITS, Fact.NONFINITE_CAUSE, Fact.DDP_REDUCTION}),
    ],
)
def test_only_wanted_facts_are_collected(monitor, spared):
    class Peeking(Net):
        def on_train_start(self):
            self.facts = callback._session.watcher.observer.facts

    fit(module := Peeking(), callback := monitor(), steps=1)
    assert Fact.GRADIENTS in module.facts
    assert module.facts & spared == set()


@pytest.mark.parametrize("monitor", [GradStatsMonitor, GradHealthMonitor, ParamChangeMonitor])
def test_each_monitor_settles_beside_an_ema_teacher(monitor, monkeypatch):
    records, inspect = [], NotObserved.inspect
    monkeypatch.setattr(
        NotObserved, "inspect", lambda self, record: records.append(record.step) or inspect(self, record)
    )
    assert added_calls(Teacher, epochs=2, monitor=monitor)[55:75] == [ORDINARY] * 20
    assert [step for step in records if 55 <= step < 75] == []


def test_records_are_plain_data(monkeypatch):
    filled, inspect = set(), NotObserved.inspect

    def spy(self, record):
        stored = pickle.dumps(record)
        assert b"torch._utils" not in stored, "it holds a tensor"
        assert pickle.loads(stored).step == record.step
        filled.update(name for name, value in vars(record).items() if value is not None)
        return inspect(self, record)

    monkeypatch.setattr(NotObserved, "inspect", spy)
    for model, *_, options in FAULTS[::6]:
        fit(model(), GradWatch(verbose=False), **{**options, "steps": 6})
    assert {"trace", "events", "changes", "weights", "unregistered"} <= filled


def test_each_column_of_the_table_is_written_in_one_file():
    columns, writers = {field.name for field in dataclasses.fields(Params)}, defaultdict(set)
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                owner, _, column = ast.unparse(node.value).rpartition(".")
                if owner.endswith("params") and column in columns:
                    writers[column].add(path.name)
    assert len(writers) > 30
    assert {column: files for column, files in writers.items() if len(files) > 1} == {}
