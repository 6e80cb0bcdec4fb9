"""What every shipped notebook promises, checked without a kernel."""

import re

import nbformat
import pytest

from splitlab.course.lab import shipped_lessons

LESSONS = shipped_lessons()
every_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
with_exercises = pytest.mark.parametrize("path", [p for p in LESSONS if p.name[:2] != "00"], ids=lambda path: path.stem)


def cells(path, tag=None):
    return [cell for cell in nbformat.read(path, 4).cells if tag is None or tag in cell.metadata.get("tags", [])]


def run_cell(source, namespace):
    """Run a cell whose last line is an expression, and return that value."""
    body, _, last = source.strip().rpartition("\n")
    exec(re.sub(r"^%.*", "", body, flags=re.M), namespace)
    return eval(last, namespace)


@every_lesson
def test_it_opens_with_pictures_and_no_widget_views(path):
    outputs = [output.get("data", {}) for cell in cells(path) for output in cell.get("outputs", [])]
    assert any("image/png" in data for data in outputs)
    assert not any("widget-view" in mime for data in outputs for mime in data)
    assert path.stat().st_size < 500_000


@every_lesson
def test_it_holds_no_paths_of_the_machine_that_ran_it(path):
    assert not re.findall(r"site-packages|ipykernel_\d|/tmp/", path.read_text(encoding="utf-8"))


@every_lesson
def test_its_code_fits_a_laptops_screen(path):
    code = [cell.source for cell in cells(path) if cell.cell_type == "code"]
    code += [block for cell in cells(path) for block in re.findall(r"```python\n(.*?)```", cell.source, re.S)]
    assert not [line for block in code for line in block.splitlines() if len(line) > 88]


@every_lesson
def test_its_links_lead_to_lessons(path):
    links = {link for cell in cells(path) for link in re.findall(r"\]\((\w+\.ipynb)", cell.source)}
    assert links
    assert links <= {lesson.name for lesson in LESSONS}


@with_exercises
def test_exercises_start_unsolved_and_their_solutions_pass(path):
    namespace = {"__name__": "__main__"}
    for cell in cells(path, "setup"):
        run_cell(cell.source + "\nNone", namespace)
    exercises, solutions = cells(path, "exercise"), cells(path, "solution")
    assert len(exercises) >= 2
    for exercise, solution in zip(exercises, solutions, strict=True):
        assert not run_cell(exercise.source, namespace)
        verdict = run_cell(re.search(r"```python\n(.*?)```", solution.source, re.S)[1], namespace)
        assert verdict.status == "right", verdict
