import json
from pathlib import Path

import pytest
import torch

import splitlab as sl
from splitlab.course.lab import shipped_lessons
from splitlab.doctor.findings import LESSONS
from tests.doctor.scripts import CASES, run


def test_the_same_exception_comes_out_with_a_note_and_the_report_stays():
    error, y = None, torch.ones(2, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="modified by an inplace") as caught, sl.diagnose() as report:
        y = y.exp()
        y += 1
        try:
            y.sum().backward()
        except RuntimeError as raised:
            error = raised
            raise
    assert caught.value is error
    assert report.findings[0].source == "y += 1"
    assert str(report) in error.__notes__[0]


def test_an_unrelated_exception_gets_no_note():
    with pytest.raises(KeyError) as caught, sl.diagnose() as report:
        assert "Still watching" in str(report)
        raise KeyError
    assert not hasattr(caught.value, "__notes__")


def test_source_names_and_paths_stay_text_in_html(tmp_path):
    script = tmp_path / "<i>.py"
    script.write_text(
        "import torch\n"
        "weights = {'<img src=x>': torch.nn.Parameter(torch.zeros(2))}\n"
        "weights['<img src=x>'].sqrt().sum().backward()  # <script>alert(1)</script>\n"
    )
    page = run(script)[0]._repr_html_()
    assert "&lt;script&gt;" in page and "&lt;img src=x&gt;" in page and "&lt;i&gt;.py" in page
    assert not any(tag in page for tag in ("<script", "<img", "<i>"))


def test_json_has_every_field():
    report = run(CASES / "never-cleared/zero_grad_once_an_epoch.py")[0]
    data = json.loads(report.to_json())
    assert (data["format"], data["version"], data["backwards"], data["updates"]) == ("splitlab.Report", 1, 6, 6)
    (finding,) = data["findings"]
    assert " ".join(finding) == "kind file line source message fix parameters lesson related"
    assert finding["related"][0]["source"].startswith("optimizer.step()")


def test_each_kind_has_cases_a_lesson_and_a_row_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/diagnose.md").read_text(encoding="utf-8")
    assert set(LESSONS) == {folder.name for folder in CASES.iterdir()} - {"healthy", "cured"}
    assert set(LESSONS.values()) <= {lesson.stem for lesson in shipped_lessons()}
    assert [kind for kind in LESSONS if f"| `{kind}` |" not in manual] == []
