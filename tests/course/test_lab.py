import subprocess
import sys
import zipfile
from pathlib import Path

import jupyterlab.labapp
import pytest

from splitlab import cli
from splitlab.course import lab


@pytest.fixture
def started(monkeypatch):
    calls = []
    monkeypatch.setattr(jupyterlab.labapp, "main", calls.append)
    return calls


def test_a_changed_notebook_is_kept_and_an_untouched_one_is_updated(tmp_path, monkeypatch):
    shipped, folder = [tmp_path / f"{name}.ipynb" for name in ("edited", "untouched", "deleted")], tmp_path / "mine"
    monkeypatch.setattr(lab, "shipped_lessons", lambda: shipped)
    for path in shipped:
        path.write_text("old")
    assert lab.copy_lessons(folder) == []
    (folder / "edited.ipynb").write_text("my work")
    (folder / "deleted.ipynb").unlink()
    for path in shipped:
        path.write_text("new")
    for _ in range(2):
        assert lab.copy_lessons(folder) == [folder / "edited.ipynb"]
        assert [(folder / path.name).read_text() for path in shipped] == ["my work", "new", "new"]


@pytest.mark.parametrize("folder", [[], ["a folder with spaces"]])
def test_other_arguments_go_to_jupyter(tmp_path, monkeypatch, started, folder):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["lab", *folder, "--port", "9000", "--no-browser"]) == 0
    target = tmp_path / (folder or [lab.DEFAULT_FOLDER])[0]
    assert started[0][-3:] == ["--port", "9000", "--no-browser"] and str(target) in started[0][0]
    assert (target / "00_start_here.ipynb").exists() and "token" not in str(started)


def test_a_folder_that_cannot_be_made_is_named(tmp_path, started, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["lab", str(tmp_path / "file")]) == 2
    assert "Name another folder" in capsys.readouterr().err and not started


def test_the_wheel_holds_the_lessons_and_the_types(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=Path(__file__).parents[2],
        check=True,
    )
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {f"splitlab/notebooks/{path.name}" for path in lab.shipped_lessons()} <= names
    assert {"splitlab/py.typed", "splitlab/__init__.pyi"} <= names
