"""Writes files into a folder so that they all arrive or none does, and nothing else is left.

A process that is killed can't clean up. So a small second process, which runs this file as a script, makes the staging
folder. It then moves the files into place when it is told to, or deletes them if its input just ends.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Staging:
    folder: Path  # Write the new files here.
    outdated: list[str] = field(default_factory=list)  # The names in the target that go when the new files arrive.


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Staging]:
    """A target that exists keeps its other files and its permissions, and a new one appears only when it is complete.

    Raises:
        OSError: if the target can't be written. It is then as it was.
    """
    command = [sys.executable, "-I", "-S", __file__, os.path.realpath(target)]
    pipe = subprocess.PIPE
    # In a session of its own, it outlives a signal to our whole process group.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as keeper:
        assert keeper.stdin is not None
        staging = Staging(Path(_answer_of(keeper)))
        order = None
        try:
            yield staging
            order = staging.outdated
        finally:
            print(json.dumps(order), file=keeper.stdin, flush=True)
            _answer_of(keeper)


def _answer_of(keeper: Any) -> Any:
    answer = json.loads(keeper.stdout.readline() or '{"error": ["the process that moves the files has ended"]}')
    if "error" in answer:
        raise OSError(*answer["error"])
    return answer["result"]


def _keep(target: Path) -> None:
    # A rename needs one file system, and the target may be a mount point.
    home = _nearest_existing(target)
    try:
        work = tempfile.TemporaryDirectory(prefix=".vllm_rocm_", dir=home)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    with work:
        new = Path(work.name, "new")
        folder = new / target.relative_to(home)
        folder.mkdir(parents=True)
        _answer(result=str(folder))
        outdated = json.loads(sys.stdin.readline() or "null")
        if outdated is not None:
            _flush(new)
            if home == target:
                _replace_files(new, target, outdated, Path(work.name, "old"))
            else:
                _rename_first_new_folder(folder, target)
    _answer(result=None)


def _nearest_existing(target: Path) -> Path:
    with contextlib.suppress(FileNotFoundError):
        target.stat()
        return target
    return _nearest_existing(target.parent)


def _rename_first_new_folder(folder: Path, target: Path) -> None:
    if target.parent.exists():
        folder.rename(target)
    else:
        _rename_first_new_folder(folder.parent, target.parent)


def _flush(folder: Path) -> None:
    """Or a power cut could keep the renames and lose the data."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _replace_files(new: Path, target: Path, outdated: list[str], old: Path) -> None:
    arriving = sorted(path.name for path in new.iterdir())
    leaving = [name for name in dict.fromkeys([*arriving, *outdated]) if os.path.lexists(target / name)]
    for name in leaving:
        if (target / name).is_dir():
            raise IsADirectoryError(f"{target / name} is a folder")
    for name in arriving:
        # A new shard is as private as the file of weights that it succeeds.
        earlier = [name] if name in leaving else [each for each in outdated if Path(each).suffix == Path(name).suffix]
        if earlier and (target / earlier[0]).exists():
            _copy_permissions(target / earlier[0], new / name)
    old.mkdir()
    moves = [(target / name, old / name) for name in leaving] + [(new / name, target / name) for name in arriving]
    with contextlib.ExitStack() as undo:
        for source, destination in moves:
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()


def _copy_permissions(source: Path, destination: Path) -> None:
    status = source.stat()
    with contextlib.suppress(PermissionError):  # Only root may give a file away.
        os.chown(destination, status.st_uid, status.st_gid)
    shutil.copymode(source, destination)


def _answer(**answer: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    # A service manager signals every process of a service. This one ends when the writer has.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        _keep(Path(sys.argv[1]))
    except OSError as failure:
        _answer(error=[failure.errno, failure.strerror, failure.filename] if failure.errno else [str(failure)])
