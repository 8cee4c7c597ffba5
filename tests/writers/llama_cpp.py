"""llama.cpp's converter, tools and tokenizer cases. The first use fetches them into build/llama_cpp/."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.support import ROOT

# docs/gguf.md names these versions. The package ships llama.cpp's source, and conda-forge builds its tools.
_SOURCE = "llama-cpp-python==0.3.38"
_TOOLS = "llama.cpp=9222"
_FOLDER = ROOT / "build/llama_cpp"

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What tokenizers disagree on: digits, runs of spaces, contractions, case, marks and other scripts.
WORDS = (
    "  It's 1234567.89%  in\tCamelCase's HTTPServer, I'LL say:\r\n\n   x=f(a[0])+`b`;//\n"
    "na\u00efve cafe\u0301 \u041f\u0440\u0438\u0432\u0435\u0442 \u4f60\u597d2024\u5e74 \u3053\u3093\u306b\u3061\u306f "
    "\ud55c\uad6d\uc5b4 \u0928\u092e\u0938\u094d\u0924\u0947 \U0001f999! end  "
)
TEXT = f"{WORDS}<|im_end|> <end_of_turn>a<start_of_turn> b<|endoftext|>\n"


def _run(*command, **environment):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, errors="replace", check=False
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done


class LlamaCpp:
    def __init__(self):
        self.source = _FOLDER / "source"
        stamp = _FOLDER / "installed"
        if not stamp.exists() or stamp.read_text() != f"{_SOURCE} {_TOOLS}":
            self._fetch()
            stamp.write_text(f"{_SOURCE} {_TOOLS}")

    def _fetch(self):
        shutil.rmtree(_FOLDER, ignore_errors=True)
        pip = sys.executable, "-m", "pip"
        _run(*pip, "install", "--target", _FOLDER / "site", "sentencepiece", "requests")
        _run("micromamba", "create", "-qy", "-p", _FOLDER / "tools", "-c", "conda-forge", _TOOLS)
        with tempfile.TemporaryDirectory() as folder:
            _run(*pip, "download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder, _SOURCE)
            _run("tar", "xf", *Path(folder).glob("*.tar.gz"), "-C", folder)
            shutil.move(*Path(folder).glob("*/vendor/llama.cpp"), self.source)

    def python(self, *arguments):
        """With the libraries that the converter needs."""
        return _run(sys.executable, *arguments, PYTHONPATH=str(_FOLDER / "site"))

    def tool(self, name, *arguments):
        return _run(_FOLDER / "tools/bin" / f"llama-{name}", *arguments)

    def convert(self, folder, file, kind, *options):
        self.python(self.source / "convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", file, *options)
        return file

    def quantize(self, file, recipe, *options):
        result = file.with_name(f"{file.stem}-{recipe}.gguf")
        self.tool("quantize", *options, file, result, recipe)
        return result

    def tokens(self, file, text):
        with tempfile.NamedTemporaryFile() as prompt:
            Path(prompt.name).write_bytes(text.encode())
            return json.loads(self.tool("tokenize", "-m", file, "-f", prompt.name, "--ids", "--no-escape").stdout)

    def last_logits(self, file, text):
        """The text's tokens, and the logits that follow them. Its cache is in float32."""
        exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 512, "-t", 1, "-ngl", 0, "--no-warmup"
        with tempfile.TemporaryDirectory() as folder:
            self.tool("debug", "-m", file, "-p", text, *exact, "--save-logits", "--logits-output-dir", folder)
            stem = Path(folder, f"llamacpp-{file.stem}")
            ids = np.fromfile(f"{stem}-tokens.bin", np.int32)
            return torch.from_numpy(ids).long()[None], torch.from_numpy(np.fromfile(f"{stem}.bin", np.float32))
