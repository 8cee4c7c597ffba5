"""What a call's arguments say about drafts. They are transformers' own."""

from numbers import Integral
from typing import Any, NamedTuple

from vllm_rocm._decode.drafts.drafter import MOST_DRAFTS
from vllm_rocm._decode.drafts.lookup import LONGEST_MATCH
from vllm_rocm._runtime.trace import Route, record
from vllm_rocm._transformers.generate.drafting.mtp_layer import has_loaded_mtp
from vllm_rocm._transformers.generate.families import FAMILIES

DRAFTS_OFF = "drafts_off"
_THEIR_OPTIONS = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type")


def record_drafts_off(reason: str) -> None:
    record(Route(DRAFTS_OFF, reason))


def why_theirs(model: Any, config: Any, call: dict[str, Any]) -> str | None:
    """Names a kind of drafting that is left to transformers, or to its error."""
    if name := next((name for name in _THEIR_OPTIONS if getattr(config, name, None) is not None), None):
        return f"the call drafts with {name}"
    if config.use_mtp and FAMILIES[model.config.model_type].mtp is None:
        return "the fused decoder knows no MTP layer of this family"
    if (assistant := call.get("assistant_model")) is None:
        return None
    if assistant.config.model_type not in FAMILIES:
        return f"the fused decoder does not know the assistant's model type {assistant.config.model_type}"
    sizes = {each.config.get_text_config().vocab_size for each in (model, assistant)}
    has_its_own = len(sizes) > 1 or call.get("assistant_tokenizer") is not None
    return "the assistant has a vocabulary of its own" if has_its_own else None


class DraftRequest(NamedTuple):
    lookup: int  # The most drafts from lookup, which may be none.
    longest_match: int
    uses_mtp: bool
    demands_mtp: bool  # Otherwise it is used only because it was loaded.
    assistant: Any
    most: int  # From the MTP layer or the assistant.
    is_constant: bool

    @classmethod
    def of(cls, model: Any, config: Any, call: dict[str, Any]) -> "DraftRequest":
        """`config` has the call's settings, with transformers' defaults."""
        assistant = call.get("assistant_model")
        configs = call.get("generation_config"), model.generation_config, getattr(assistant, "generation_config", None)

        def given(name: str) -> Any:
            values = call.get(name), *(getattr(each, name, None) for each in configs)
            return next((value for value in values if value is not None), None)

        lookup = _count("prompt_lookup_num_tokens", config.prompt_lookup_num_tokens, 1, 0)
        longest_match = _count("max_matching_ngram_size", config.max_matching_ngram_size or None, 1, LONGEST_MATCH)
        is_default = config.use_mtp is None and assistant is None and has_loaded_mtp(model)
        uses_mtp = bool(config.use_mtp) or is_default
        # transformers' own schedule leaves a fraction in an assistant's config.
        most = given("num_assistant_tokens") if uses_mtp or assistant is not None else None
        most = _count("num_assistant_tokens", int(most) if isinstance(most, float) else most, 0, MOST_DRAFTS)
        is_constant = given("num_assistant_tokens_schedule") == "constant"
        return cls(
            min(lookup, MOST_DRAFTS), longest_match, uses_mtp and most > 0, bool(config.use_mtp),
            assistant if most else None, min(most, MOST_DRAFTS), is_constant,
        )  # fmt: skip

    @property
    def is_wanted(self) -> bool:
        return bool(self.lookup) or self.uses_mtp or self.assistant is not None


def _count(name: str, value: Any, least: int, default: int) -> int:
    if value is None:
        return default
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"generate: {name} is {value!r}; expected an integer from {least} up")
    return int(value)
