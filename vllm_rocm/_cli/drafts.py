"""The flags that choose a command's drafts. Each has the name of an argument of `generate`."""

from typing import Annotated, Any, NamedTuple

import typer

from vllm_rocm._decode.drafts.drafter import MOST_DRAFTS

Drafts = Annotated[bool, typer.Option(help="Guess several tokens and check them in one pass. The text stays the same.")]
UseMtp = Annotated[
    bool | None, typer.Option(help="Draft with the model's MTP layer.", show_default="if the model has one")
]
LookupTokens = Annotated[
    int | None,
    typer.Option(min=0, help="Draft up to so many tokens by lookup in the text.", show_default=str(MOST_DRAFTS)),
]
AssistantModel = Annotated[str | None, typer.Option(help="A smaller model with the same tokenizer, which drafts.")]
AssistantTokens = Annotated[
    int | None,
    typer.Option(
        min=1, help="Draft up to so many tokens with the MTP layer or the assistant.", show_default=str(MOST_DRAFTS)
    ),
]


class DraftFlags(NamedTuple):
    use_mtp: bool | None = None
    lookup_tokens: int | None = None
    assistant_tokens: int | None = None

    def arguments(self, model: Any, assistant: Any) -> dict[str, Any]:
        """Raises ValueError for drafts that would be transformers' own, since those draw other tokens from a seed."""
        from vllm_rocm._transformers.generate.drafting.request import why_theirs
        from vllm_rocm._transformers.generate.families import FAMILIES

        given = {"use_mtp": self.use_mtp, "num_assistant_tokens": self.assistant_tokens, "assistant_model": assistant}
        given = {name: value for name, value in given.items() if value is not None}
        lookup = self.lookup_tokens
        if model.config.model_type in FAMILIES:
            lookup = MOST_DRAFTS if lookup is None else lookup
            reason = why_theirs(model, self, given)
        else:
            is_asked = lookup or self.use_mtp or assistant is not None
            reason = f"the fused decoder does not know the model type {model.config.model_type}" if is_asked else None
        if reason:
            raise ValueError(f"it can't draft as asked: {reason}")
        return given | {"prompt_lookup_num_tokens": lookup or None}


NO_DRAFTS = DraftFlags(use_mtp=False, lookup_tokens=0)
