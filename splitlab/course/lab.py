"""``splitlab lab``: give the user their own copy of the lessons, and open it."""

import hashlib
import sys
from pathlib import Path

DEFAULT_FOLDER = "splitlab-lessons"
_RECORDS = ".splitlab"


def shipped_lessons() -> list[Path]:
    """The notebooks: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"
    return sorted(folder.glob("*.ipynb"))


def copy_lessons(folder: Path) -> list[Path]:
    """Bring ``folder`` up to date, and return the notebooks that were left alone because the user changed them.

    An empty file named after the hash of each copy tells a lesson that is merely old from one that was edited.
    """
    records = folder / _RECORDS
    records.mkdir(parents=True, exist_ok=True)

    def record(content: bytes) -> Path:
        return records / hashlib.sha256(content).hexdigest()

    kept = []
    for lesson in shipped_lessons():
        target, content = folder / lesson.name, lesson.read_bytes()
        record(content).touch()
        present = target.read_bytes() if target.exists() else None
        if present is not None and not record(present).exists():
            kept.append(target)
        elif present != content:
            target.write_bytes(content)
    return kept


def open_lab(folder: Path, jupyter_args: list[str]) -> int:
    """Copy the lessons to ``folder`` and run JupyterLab there until the user stops it."""
    folder = folder.expanduser().resolve()
    try:
        kept = copy_lessons(folder)
    except OSError as error:
        print(f"splitlab: can't put the lessons in {folder}: {error}. Name another folder.", file=sys.stderr)
        return 2
    print(f"The lessons are in {folder}")
    for notebook in kept:
        print(f"Kept your changes to {notebook.name}. Rename or delete it to get a fresh copy.")
    sys.stdout.flush()

    from jupyterlab.labapp import main

    first = shipped_lessons()[0].name
    main([f"--ServerApp.root_dir={folder}", f"--LabApp.default_url=/lab/tree/{first}", *jupyter_args])
    return 0
