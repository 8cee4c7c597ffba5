"""The loop of greedy and sampled `generate`. Its preparation stays transformers' own.

    device   | step i            | choose token i | step i + 1                       | choose token i + 1
    host     | queues both of these               | reads token i, stops or streams

Only the model's step runs ahead of the stopping criteria. Processors, the random generator and streamers see what
they would see in transformers' loop. Those that a user wrote may also change the model, so it is watched then. A step
runs ahead of such a streamer only if it can be undone, and if the streamer can't have the cache.

While drafts pay, the passes of trials.py take the place of these steps.
"""

import math
from typing import Any

from torch import Tensor
from transformers import DynamicCache, MaxLengthCriteria

from vllm_rocm._ops.core.eligibility import card_for
from vllm_rocm._ops.gemm.dense import MAX_TOKENS
from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.drafting.request import DraftRequest
from vllm_rocm._transformers.generate.drafting.sources import DraftSources
from vllm_rocm._transformers.generate.passes import Passes
from vllm_rocm._transformers.generate.reply import Reply
from vllm_rocm._transformers.generate.snapshot import runs_users_code
from vllm_rocm._transformers.generate.token_choice import why_drafts_would_show
from vllm_rocm._transformers.generate.trials import Trials

# The decoder follows the first of these, and the rest matter only before the first token.
_KNOWN_KEYWORDS = {
    "cache", "attention_mask", "position_ids", "use_cache", "logits_to_keep",
    "inputs_embeds", "pixel_values", "token_type_ids", "mm_encoder_outputs", "tokenizer",
    "mm_token_type_ids", "image_grid_thw", "pixel_values_videos", "video_grid_thw", "second_per_grid_ts", "image_sizes",
    "image_position_ids", "video_position_ids", "num_frames_per_video", "input_features", "input_features_mask",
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
    model: Any, sequences: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, request: DraftRequest,
    keywords: dict[str, Any],
) -> Any:  # fmt: skip
    has_users_cache = getattr(keywords["cache"], "_is_user_defined", False)
    returns_cache = config.return_dict_in_generate or has_users_cache
    reply = Reply(sequences, processors, criteria, config, streamer, has_users_cache=has_users_cache)
    may_change = reply.has_users_streamer or any(map(runs_users_code, (*processors, *criteria)))
    streamer_has_the_cache = reply.has_users_streamer and has_users_cache
    sources = DraftSources(model, request)
    if request.is_wanted and (reason := why_drafts_would_show(processors, criteria)):
        sources.stop(reason)
    if streamer_has_the_cache:
        sources.stop("the call has both a streamer of its own and a cache, which must be true at each token")
    max_length = min((one.max_length for one in criteria if isinstance(one, MaxLengthCriteria)), default=math.inf)
    passes = Passes(model, keywords, max_length, sources, may_change=may_change, returns_cache=returns_cache)
    trials = Trials(reply, passes, sources)

    try:
        logits = passes.first_logits(sequences, config)
        is_first = True
        while True:
            reply.choose(logits)
            if is_first and not may_change:
                passes.prepare_steps(reply.sequences)
            is_first = False
            # Looking for changes takes the host's time, so it is best done while the device runs the next step.
            looks_later = reply.has_users_streamer or passes.can_undo_a_step
            if not looks_later:
                passes.notice_changes()
            # A recurrent state can't go back, as it must if it is returned after a stop or the model is changed.
            can_run_ahead = passes.can_undo_a_step or not (returns_cache or reply.has_users_streamer)
            if can_run_ahead and not streamer_has_the_cache and not trials.are_expected:
                passes.run_ahead(reply.sequences[:, -1])  # A criterion may have changed the tokens.
            tokens = reply.read()
            if reply.is_over:
                break
            if looks_later:
                passes.notice_changes()
            trials.run_after(tokens)
            if reply.is_over:
                break
            logits = passes.next_logits(reply.sequences)
    except BaseException as error:
        passes.close(error)
        raise
    passes.close(None)
    return reply.finished(passes.keywords["cache"])
