"""The loop of greedy and sampled `generate`. Its preparation stays transformers' own.

    device   | step i            | choose token i | step i + 1                       | choose token i + 1
    host     | queues both of these               | reads token i, stops or streams

Only the model's step runs ahead of the stopping criteria. Processors, the random generator and streamers see what
they would see in transformers' loop. Those that a user wrote may also change the model, so it is watched then. A step
runs ahead of such a streamer only if it can be undone, and if the streamer can't have the cache.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

from vllm_rocm._ops.core.eligibility import card_for
from vllm_rocm._ops.gemm.dense import MAX_TOKENS
from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.passes import Passes
from vllm_rocm._transformers.generate.snapshot import runs_users_code
from vllm_rocm._transformers.generate.token_choice import Sampler, StopChecker

# The decoder follows the first of these, and the rest matter only before the first token.
_KNOWN_KEYWORDS = {
    "cache", "attention_mask", "position_ids", "use_cache", "logits_to_keep",
    "inputs_embeds", "pixel_values", "token_type_ids", "mm_encoder_outputs", "tokenizer",
    "mm_token_type_ids", "image_grid_thw", "pixel_values_videos", "video_grid_thw",
}  # fmt: skip


def why_by_layer(model: Any, tokens: Tensor, config: Any, keywords: dict[str, Any]) -> str | None:
    """What can be told at once. `Passes` looks at the model's layers and the cache's."""
    cache = keywords.get("cache")
    if config.output_attentions or config.output_hidden_states:
        return "the attention weights or the hidden states are asked for"
    if config.is_assistant:
        return "the model drafts for another"
    if not keywords.get("use_cache") or cache is None:
        return "the call uses no cache"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"the cache is a {type(cache).__name__}; expected a DynamicCache that is not offloaded"
    for name, value in keywords.items():
        if name not in _KNOWN_KEYWORDS and value is not None and value is not False:
            return f"generate was given {name}"
    if keywords.get("position_ids") is None:
        return "the model's forward takes no position_ids"
    if not 0 < len(tokens) <= MAX_TOKENS:
        return f"there are {len(tokens)} sequences; expected up to {MAX_TOKENS}"
    if torch_internals.is_any_autocast_enabled():
        return "autocast is on"
    try:
        card_for([tokens, next(model.parameters())])
    except UnsupportedError as error:
        return str(error)
    return None


def sample(
    model: Any, sequences: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, keywords: dict[str, Any]
) -> Any:
    returns_cache = config.return_dict_in_generate or getattr(keywords["cache"], "_is_user_defined", False)
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    sampler = Sampler(processors, config.do_sample)
    stop_checker = StopChecker(criteria, config._pad_token_tensor, sequences)
    has_users_streamer = streamer is not None and runs_users_code(streamer)
    may_change = has_users_streamer or any(map(runs_users_code, (*processors, *criteria)))
    passes = Passes(
        model, keywords, criteria.max_length or math.inf, may_change=may_change, returns_cache=returns_cache
    )
    streamer_has_the_cache = has_users_streamer and getattr(keywords["cache"], "_is_user_defined", False)

    try:
        logits = passes.first_logits(sequences, config)
        is_first = True
        while True:
            logits = logits.to(sequences.device, torch.float32, copy=True)
            scores = sampler.scores(sequences, logits)
            if all_scores is not None:
                all_scores += (scores,)
            if all_logits is not None:
                all_logits += (logits,)
            tokens, witness = sampler.choose(scores)
            tokens = stop_checker.padded(tokens)
            sequences = torch.cat([sequences, tokens[:, None]], 1)
            stop_checker.start_reading(sequences, tokens, all_scores, witness)
            if is_first and not may_change:
                passes.prepare_steps(sequences)
            is_first = False
            # Looking for changes takes the host's time, so it is best done while the device runs the next step.
            looks_later = has_users_streamer or passes.can_undo_a_step
            if not looks_later:
                passes.notice_changes()
            # A recurrent state can't go back, as it must if it is returned after a stop or the model is changed.
            if not streamer_has_the_cache and (passes.can_undo_a_step or not (returns_cache or has_users_streamer)):
                passes.run_ahead(sequences[:, -1])  # A criterion may have changed the tokens.
            tokens_on_host = stop_checker.finish_reading()
            if streamer is not None:
                streamer.put(tokens_on_host)
            if stop_checker.all_done:
                break
            if looks_later:
                passes.notice_changes()
            logits = passes.next_logits(sequences)
    except BaseException as error:
        passes.close(error)
        raise
    passes.close(None)

    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    cache = passes.keywords["cache"]
    return GenerateDecoderOnlyOutput(sequences=sequences, scores=all_scores, logits=all_logits, cache=cache)  # type: ignore[arg-type]
