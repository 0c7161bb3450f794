import subprocess
import sys
import zipfile
from pathlib import Path

import lightning_gradwatch

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


def test_every_public_name_exists():
    assert [
        getattr(lightning_gradwatch, name).__name__ for name in lightning_gradwatch.__all__
    ] == lightning_gradwatch.__all__


def test_imports_are_light():
    code = """
import sys, lightning_gradwatch.autoload
print(lightning_gradwatch.autoload.callbacks(), "torch" in sys.modules)
import lightning
before = set(sys.modules)
from lightning_gradwatch import *
print(sorted({"wandb", "mlflow", "tensorboard", "tensorboardX", "PIL", "jinja2"} & set(sys.modules) - before))
"""
    assert python("-c", code).splitlines() == ["[] False", "[]"]


def test_the_wheel_built_from_the_sdist_holds_every_file(tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    files = (path for path in (ROOT / "lightning_gradwatch").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert {path.relative_to(ROOT).as_posix() for path in files} <= packed
