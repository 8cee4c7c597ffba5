"""Reads one JSON object of quantization settings, so that no entry goes unnoticed."""

import re
from collections.abc import Collection, Mapping
from typing import Any

_MATCH_SECONDS = 0.1

# Other spellings of a value, after `word` has simplified them.
_SYNONYMS = {
    "autogptq": "gptq", "autoawq": "awq", "intel/autoround": "autoround", "modeloptfp8": "modelopt",
    "modeloptfp4": "modelopt", "modeloptmixed": "modelopt",
    "e4m3fn": "e4m3", "fp8e4m3": "e4m3", "fp8e4m3fn": "e4m3", "float8e4m3": "e4m3", "float8e4m3fn": "e4m3",
    "e8m0": "ue8m0", "e8m0fnu": "ue8m0", "float8e8m0fnu": "ue8m0", "float32": "float", "fp32": "float",
}  # fmt: skip

# A key with one of these words says who wrote the checkpoint, when, or from what.
_PROVENANCE = {
    "author", "by", "calib", "calibration", "comment", "comments", "commit", "created", "creator", "dataset", "date",
    "description", "generator", "library", "license", "meta", "metadata", "note", "notes", "origin", "original",
    "producer", "provenance", "provider", "quantizer", "revision", "source", "timestamp", "tool", "toolkit", "uri",
    "url", "version", "versions", "writer", "with", "from", "exporter", "exported", "vendor", "framework", "git",
    "hash", "samples", "name", "path", "repo", "time", "contact",
}  # fmt: skip
# These words name a step that the reader must repeat as the model runs.
_STEPS = {"adapter", "hadamard", "rotation", "transform"}
# Beside one of these words, a version or a source may be that of the tensors' meaning.
_MEANING = _STEPS | {
    "format", "layout", "pack", "packing", "scale", "scales", "schema", "zero", "zeros", "bias", "offset", "codebook",
    "order", "permutation", "dtype", "weight", "weights",
}  # fmt: skip
# These record how the values were chosen, or pick a kernel of another library. Writers put them under any method.
_HARMLESS = {
    "damp_percent", "damp_auto_increment", "static_groups", "true_sequential", "act_group_aware", "hyb_act", "mse",
    "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs", "base_model", "seed",
    "block_name_to_quantize", "model_name_or_path", "module_name_preceding_first_block", "model_file_base_name",
    "device", "pack_impl", "offload_to_disk", "offload_to_disk_path", "max_input_length", "use_cuda_fp16",
    "use_exllama", "disable_exllama", "exllama_config", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "dequantize",
    "iters", "lr", "minmax_lr", "nsamples", "seqlen", "amp", "train_bs", "scale_dtype", "model_free",
    "gradient_accumulate_steps", "low_gpu_mem_usage", "enable_minmax_tuning", "enable_norm_bias_tuning",
    "enable_quanted_input", "quant_block_list", "to_quant_block_names", "fail_safe", "v2_alpha",
    "v2", "v2_memory_device", "gptaq", "gptaq_alpha", "gptaq_memory_device", "hessian_chunk_size",
}  # fmt: skip


def word(value: object) -> str:
    """One spelling of a value. Writers differ in case and separators, and some write an enum's or a dtype's prefix."""
    name = re.sub(r"^[a-z]+\.(?=[a-z])", "", str(value).strip().lower())
    plain = re.sub(r"(?<=\w)[-_ ]", "", name)
    return _SYNONYMS.get(plain, plain)


class Settings:
    """A reader asks for each entry that it honours, and `refuse_the_rest` then names any other."""

    def __init__(self, name: str, entries: object, prefix: str = "", may_be_empty: bool = False) -> None:
        if not isinstance(entries, Mapping) or not (entries or may_be_empty):
            raise ValueError(f"{name} is {entries!r}; expected a JSON object with entries")
        self.entries: Mapping[str, Any] = entries
        self._prefix = prefix
        self._asked: set[str] = set()

    def get(self, *names: str, default: Any = None) -> Any:
        """`names` are synonyms."""
        self._asked.update(names)
        return next((self.entries[name] for name in names if self.entries.get(name) is not None), default)

    def section(self, name: str) -> "Settings":
        """An object within this one. It may be absent."""
        label = self._prefix + name
        return Settings(label, self.get(name, default={}), f"{label}.", may_be_empty=True)

    def unsupported(self, name: str, expected: object) -> ValueError:
        value = self.entries.get(name)
        return ValueError(f"{self._prefix}{name} is {value!r}, which is unsupported; expected {expected}")

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default=default)
        if value not in (True, False):
            raise ValueError(f"{self._prefix}{name} is {value!r}; expected true or false")
        return bool(value)

    def choice(self, name: str, *allowed: str) -> str | None:
        """The one of `allowed` that the entry spells, or None if there is no entry."""
        return None if self.get(name) is None else self.required_choice(name, *allowed)

    def required_choice(self, name: str, *allowed: str) -> str:
        value = word(self.get(name))
        for each in allowed:
            if word(each) == value:
                return each
        raise self.unsupported(name, " or ".join(allowed))

    def group_size(self, *names: str, default: int) -> int:
        """-1 means a whole row."""
        value = self.get(*names, default=default)
        if type(value) is not int or value < -1:
            raise ValueError(f"{self._prefix}{names[0]} is {value!r}; expected a positive integer, or -1")
        return value or -1

    def names(self, name: str) -> list[str]:
        """A list of strings, or of lists of them."""
        value = self.get(name, default=[])
        items = value if isinstance(value, list) else [value]
        flat = [each for item in items for each in (item if isinstance(item, list) else [item])]
        if not all(isinstance(each, str) for each in flat):
            raise ValueError(f"{self._prefix}{name} is {value!r}; expected a list of names")
        return flat

    def bits(self, *names: str, among: Collection[int], default: int | None = None) -> int:
        value = self.get(*names, default=default)
        for bits in among:
            if value in (bits, str(bits)):
                return bits
        expected = " or ".join(map(str, among))
        raise ValueError(f"{self._prefix}{names[0]} is {value!r}, which is unsupported; expected {expected}")

    def refuse_the_rest(self, harmless: Collection[str] = ()) -> None:
        """An entry that is null, false or empty is switched off, whatever it would mean."""
        for name, value in self.entries.items():
            is_off = value is None or value is False or value in ("", [], {})
            if is_off or name in self._asked or name in harmless or name in _HARMLESS:
                continue
            if not _is_provenance(name):
                raise ValueError(
                    f"the setting {self._prefix}{name} is unsupported, and may change the result: {value!r}"
                )
            if isinstance(value, Mapping):
                self.section(name).refuse_a_change_of_meaning()

    def refuse_a_change_of_meaning(self) -> None:
        """For a writer's free-form notes, among which some record a step that the reader must repeat."""
        self.refuse_the_rest({name for name in self.entries if not _words_of(name) & _STEPS})


def _is_provenance(name: str) -> bool:
    words = _words_of(name)
    return bool(words & _PROVENANCE) and not words & _MEANING


def _words_of(name: str) -> set[str]:
    """Of a key in snake case or camel case."""
    return {each.lower() for each in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def matches(pattern: str, layer: str) -> bool:
    """The pattern comes from a file, and `re` can't limit its time."""
    import regex

    try:
        return regex.match(pattern, layer, timeout=_MATCH_SECONDS) is not None
    except (regex.error, TimeoutError) as error:
        raise ValueError(f"the pattern {pattern!r} can't be matched: {error}") from None
