"""Finds the files that a name stands for, on disk or on the hub. Importing this imports no other library."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_rocm._runtime.text import one_line

Name = str | os.PathLike[str]

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_WITH_TYPE = re.compile(r"(?P<place>[^:]+):(?P<type>[\w.-]+)")
_TYPE = re.compile(
    r"(?<![a-z\d])(?:UD-)?([IT]?Q\d(?:_[a-z\d]+)+|B?F16|F32|(?:MX|NV)FP4(?:_MOE)?)(?![a-z\d])", re.IGNORECASE
)
_MTP = re.compile("^mtp-", re.IGNORECASE)
# Repositories keep these beside a model: its vision tower, its MTP layer alone, and statistics for quantizing.
_COMPANION = re.compile(rf"(^|[-._])mmproj|{_MTP.pattern}|imatrix(\.gguf)?$", re.IGNORECASE)
_MAX_LISTED = 12


def is_gguf(name: Name, gguf_file: str | None = None) -> bool:
    """Whether `name` is meant as a GGUF model, which need not exist."""
    path = Path(name)
    if gguf_file is not None:
        return True
    if os.path.isdir(path):  # noqa: PTH112  (Path's own raises for a name that is too long.)
        return False
    if os.path.isfile(path) and path.suffix.lower() != ".gguf":  # noqa: PTH113
        with path.open("rb") as stream:
            return stream.read(4) == b"GGUF"
    return path.suffix.lower() == ".gguf" or (isinstance(name, str) and _WITH_TYPE.fullmatch(name) is not None)


def part_names(first: str, count: int) -> list[str]:
    """The names of all the parts of a split file."""
    found = _PART.search(first)
    if found is None or (int(found[1]), int(found[2])) != (1, count):
        raise ValueError(f"it is the first of {count} parts, so its name must end with -00001-of-{count:05}.gguf")
    return [_PART.sub(f"-{number:05}-of-{count:05}", first) for number in range(1, count + 1)]


def locate(name: Name, gguf_file: str | None = None) -> Path:
    """The file, or its first part. A hub model's parts are all downloaded.

    Raises:
        FileNotFoundError: if there is no such file, or if a type names several.
    """
    place, kind = _place_and_type(name, gguf_file)
    if place is None:
        return _existing(Path(name))
    if Path(place).is_dir():
        return _existing(
            Path(place, _file_of_type(place, _files_under(Path(place)), kind) if gguf_file is None else gguf_file)
        )
    if Path(place).exists() or place.startswith((".", "/", "~")) or place.count("/") > 1:
        raise FileNotFoundError(one_line(f"{place} is not a folder"))
    return fetch(place, _file_of_type(place, _listing(place), kind) if gguf_file is None else os.fspath(gguf_file))


def repository_of(name: Name, gguf_file: str | None) -> str | None:
    """Of a name that `locate` has found, if it found it on the hub."""
    place, _ = _place_and_type(name, gguf_file)
    return None if place is None or Path(place).is_dir() else place


def fetch(repository: str, first: str) -> Path:
    """Downloads a file with all its parts. Raises FileNotFoundError if that fails."""
    from huggingface_hub import hf_hub_download

    with _asking_the_hub(repository):
        split = _PART.search(first)
        names = part_names(first, int(split[2])) if split and int(split[1]) == 1 else [first]
        paths = [hf_hub_download(repository, name) for name in names]
    return Path(paths[0])


def mtp_files(model: Path, repository: str | None) -> list[str]:
    """Those of the model's type come first, then Q8_0, the other quantized types and the rest, each by name."""

    def rank(file: str) -> tuple[bool, bool, bool, str]:
        kind = _type_of(file)
        return kind != _type_of(model.name), kind != "Q8_0", "Q" not in kind and "FP4" not in kind, file

    files = _listing(repository) if repository else _files_near(model)
    return sorted((file for file in files if _is_a_first_part(file) and _MTP.match(Path(file).name)), key=rank)


def without_type(file: str) -> str:
    return _TYPE.sub("", _PART.sub("", Path(file).name))


def _type_of(file: str) -> str:
    return "".join(_TYPE.findall(Path(file).name)[-1:]).upper()


def _files_near(model: Path) -> list[str]:
    """A repository may keep a model in a folder that is named for its type, and its MTP files in one named MTP."""
    own = model.absolute().parent
    folders = [own, own.parent] if _TYPE.fullmatch(own.name) else [own]
    return [str(path) for folder in folders for pattern in ("*", "[Mm][Tt][Pp]/*") for path in folder.glob(pattern)]


def _place_and_type(name: Name, gguf_file: str | None) -> tuple[str | None, str]:
    """The place is a folder or a repository. A file's own path has none."""
    text = os.fspath(name)
    if gguf_file is not None:
        return text, ""
    if not Path(text).exists() and Path(text).suffix.lower() != ".gguf" and (typed := _WITH_TYPE.fullmatch(text)):
        return typed["place"], typed["type"]
    return None, ""


def _existing(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(one_line(f"there is no file {path}"))
    return path


@contextmanager
def _asking_the_hub(repository: str) -> Iterator[None]:
    from huggingface_hub.utils import httpx

    try:
        yield
    except (OSError, ValueError, httpx.HTTPError) as error:
        message = f"{repository} is not a folder, and the hub did not give it: {error}"
        raise FileNotFoundError(one_line(message)) from error


def _listing(repository: str) -> list[str]:
    with _asking_the_hub(repository):
        return _files_on_the_hub(repository)


def _files_under(folder: Path) -> list[str]:
    """Repositories put the parts of a split file into a folder of their own."""
    return [str(path.relative_to(folder)) for pattern in ("*", "*/*") for path in folder.glob(pattern)]


def _files_on_the_hub(repository: str) -> list[str]:
    """Without a connection, those that have been downloaded."""
    from huggingface_hub import constants, list_repo_files
    from huggingface_hub.utils import httpx

    try:
        return list_repo_files(repository)
    except (ConnectionError, httpx.TransportError):
        cache = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
        if not (cache / "refs/main").exists():
            raise
        return _files_under(cache / "snapshots" / (cache / "refs/main").read_text().strip())


def _file_of_type(place: str, files: Iterable[str], wanted: str) -> str:
    """The type ends a file's name, or else is a word of it. Q4_K_M means UD-Q4_K_M only where there is no plain one."""
    stems = {file: _PART.sub("", Path(file).name)[: -len(".gguf")] for file in sorted(files) if _is_a_model(file)}
    word = rf"(^|[-._]){re.escape(wanted)}"
    for pattern in (rf"(?<!UD){word}$", rf"{word}$", rf"{word}[-.]"):
        fitting = [file for file, stem in stems.items() if re.search(pattern, stem, re.IGNORECASE)]
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise FileNotFoundError(one_line(f"{place} has several {wanted} files: {_listed(fitting)}; name one"))
    others = f"it has {_listed(list(stems))}" if stems else "it has no GGUF model"
    raise FileNotFoundError(one_line(f"{place} has no {wanted} file; {others}"))


def _is_a_first_part(file: str) -> bool:
    split = _PART.search(file)
    return file.lower().endswith(".gguf") and (split is None or int(split[1]) == 1)


def _is_a_model(file: str) -> bool:
    return _is_a_first_part(file) and not _COMPANION.search(Path(file).name)


def _listed(files: list[str]) -> str:
    rest = f" and {len(files) - _MAX_LISTED} more" if len(files) > _MAX_LISTED else ""
    return ", ".join(files[:_MAX_LISTED]) + rest
