"""The files of a checkpoint, in a folder or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

from vllm_rocm._runtime.files import read_small_file
from vllm_rocm._runtime.text import one_line

MAX_CONFIG_BYTES = 1 << 24

# A checkpoint with a tokenizer has at least one of these.
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


class Folder:
    """A hub model's files are downloaded one by one, as they are asked for.

    Raises:
        FileNotFoundError: if `name` is neither a folder nor a hub model that can be reached.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.local = Path(name) if Path(name).is_dir() else None
        if self.local is not None:
            return
        if not isinstance(name, str) or Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise FileNotFoundError(one_line(f"{name} is not a folder"))
        try:
            found = self.find("config.json")
        except (OSError, ValueError) as error:
            raise FileNotFoundError(
                one_line(f"{name} is not a folder, and the hub did not give it: {error}")
            ) from error
        if found is None:
            hint = f"for a GGUF model, add its type, as in {name}:Q4_K_M"
            raise FileNotFoundError(one_line(f"{name} is not a folder, and the hub has no config.json for it; {hint}"))

    def find(self, file: str) -> Path | None:
        if self.local is not None:
            return self.local / file if (self.local / file).exists() else None
        from transformers.utils import cached_file

        found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False)
        return None if found is None else Path(found)

    def glob(self, pattern: str) -> list[Path]:
        return [] if self.local is None else sorted(self.local.glob(pattern))

    def files(self) -> list[str]:
        """The paths of all its files, but for hidden ones."""
        if self.local is None:
            from huggingface_hub import is_offline_mode, list_repo_files

            if not is_offline_mode():
                return [file for file in list_repo_files(self.name) if not _is_hidden(Path(file))]
        root = self.on_disk()
        paths = (path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file())
        return [str(path) for path in paths if not _is_hidden(path)]

    def on_disk(self) -> Path:
        """For a hub model, the folder of the files that have been downloaded."""
        config = self.local / "config.json" if self.local is not None else self.find("config.json")
        assert config is not None
        return config.parent.absolute()

    def tokenizer(self, config: Any = None) -> Any:
        from transformers import AutoTokenizer

        # Without any of these, transformers may build an empty tokenizer.
        if not any(map(self.find, TOKENIZER_FILES)):
            raise ValueError("it has no tokenizer files, such as tokenizer.json")
        try:
            return AutoTokenizer.from_pretrained(self.name, config=config, trust_remote_code=False)
        except Exception as error:  # A damaged file raises whatever the line that first uses it does.
            raise ValueError(f"its tokenizer can't be loaded: {error}") from error

    def hint_of_gguf(self) -> str:
        """For an error that says what the folder lacks."""
        files = self.glob("*.gguf")
        return f"; to load a GGUF file, name it, as in {files[0]}" if files else ""

    def read_json(self, file: str, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any] | None:
        """None if there is no such file."""
        path = self.find(file)
        if path is None:
            return None
        try:
            content = read_small_file(path, max_bytes)
        except (OSError, ValueError) as error:
            raise ValueError(f"{file} can't be read: {error}") from None
        return parse_json(file, content)


def _is_hidden(path: Path) -> bool:
    return any(step.startswith(".") for step in path.parts)


def parse_json(file: str, content: bytes) -> dict[str, Any]:
    try:
        value = json.loads(content)  # From bytes, it knows a byte order mark and UTF-16.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} holds a {type(value).__name__}; expected a JSON object")
    return value
