import json
import warnings
from pathlib import Path

import fsspec
import pytest
from lightning.pytorch.loggers import CSVLogger
from support import Cut, MemoryLogger, NanAt, fit, run_script

from lightning_gradwatch import Finding, GradWatch


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_json_holds_the_findings_and_no_nan():
    logger = CSVLogger(".")
    watch = fit(NanAt(5), logger=logger)
    report = strict_json(Path(logger.log_dir, "gradwatch", "report.json").read_text())
    assert (report["schema_version"], report["outcome"]) == (1, "finished")
    assert list(map(Finding.from_dict, report["findings"])) == watch.findings
    assert report["stats"]["head.bias"]["norm"] is None
    assert sorted(path.name for path in Path(logger.log_dir, "gradwatch").iterdir()) == ["report.html", "report.json"]


def test_json_is_there_as_soon_as_a_finding_is():
    class Peeking(Cut):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.report = strict_json(Path("here/report.json").read_text())

    fit(module := Peeking(), GradWatch(report=Path("here")))
    assert (module.report["outcome"], module.report["findings"][0]["check"]) == ("running", "no_grad")


def test_any_fsspec_folder():
    fit(Cut(), GradWatch(report="memory://reports"))
    assert strict_json(fsspec.filesystem("memory").cat("reports/report.json"))["counts"]["error"] == 1


def test_reports_can_be_turned_off():
    fit(Cut(), GradWatch(report=False), logger=CSVLogger("."))
    assert not list(Path().rglob("report.*"))


def test_a_folder_that_cannot_be_written_costs_one_warning():
    Path("file").touch()
    logger = MemoryLogger()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(Cut(), GradWatch(report="file/below"), logger=logger)
    assert sum("GradWatch cannot write to file/below" in str(warning.message) for warning in caught) == 1
    assert logger.curve("gradwatch/errors")[29] == 1


def test_a_remote_folder_whose_name_looks_like_a_pattern():
    files = fsspec.filesystem("memory")
    fit(Cut(), GradWatch(report="memory://lr[0.1]/run*"), steps=3)
    assert sorted(files.ls("/lr[0.1]/run*", detail=False)) == [
        f"/lr[0.1]/run*/report.{kind}" for kind in ("html", "json")
    ]


def test_two_runs_at_once_in_one_folder():
    class Outer(Cut):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 5:
                run_script("from support import *\nfit(Unused(), GradWatch(report='both'), steps=3)")

    fit(Outer(), GradWatch(report="both"), steps=9)
    reports = [strict_json(path.read_text()) for path in Path("both").glob("*.json")]
    assert sorted((report["step"], report["outcome"]) for report in reports) == [(2, "finished"), (8, "finished")]
    assert sorted("encoder gets no" in path.read_text() for path in Path("both").glob("*.html")) == [False, True]


def test_two_runs_in_turn_keep_their_captures():
    causes = [str(fit(NanAt(3), GradWatch(report="both", capture=True), steps=5).findings[0]) for _ in range(2)]
    names = ["capture_step3_rank0.pt", "capture_step3_rank0.1.pt"]
    assert {path.name for path in Path("both").glob("*.pt")} == set(names)
    assert all(name in cause for name, cause in zip(names, causes, strict=True))
