"""Moves a run's files to work_dir/superseded/N, in a way that survives a kill."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from neutral_train.utils.files import write_text

_PLAN = ".setting-aside.json"


def next_folder(work_dir: Path) -> Path:
    parent = work_dir / "superseded"
    names = os.listdir(parent) if parent.is_dir() else ()
    return parent / str(max((int(name) for name in names if name.isdecimal()), default=0) + 1)


def set_aside(work_dir: Path, files: Sequence[Path]) -> Path:
    """Return the new folder. The plan is written first, so that `finish` can carry it out."""
    folder = next_folder(work_dir)
    moves = [
        # A subclass may keep its checkpoints elsewhere.
        (os.path.relpath(file, work_dir), _place_in_run(file, work_dir))
        for file in files
    ]
    write_text(work_dir / _PLAN, json.dumps({"number": int(folder.name), "moves": moves}))
    finish(work_dir)
    return folder


def _place_in_run(file: Path, work_dir: Path) -> str:
    is_inside = file.is_relative_to(work_dir)
    return str(file.relative_to(work_dir) if is_inside else Path("checkpoints", file.name))


def finish(work_dir: Path) -> None:
    if not (path := work_dir / _PLAN).is_file():
        return
    plan = json.loads(path.read_bytes())
    for source, place in plan["moves"]:
        target = work_dir / "superseded" / str(plan["number"]) / place
        if os.path.lexists(work_dir / source) and not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(work_dir / source, target)
    path.unlink()
