"""What most architectures share: the keys of a config, and the names and the layouts of tensors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_rocm._transformers.gguf.header import FileTensor
from vllm_rocm._transformers.gguf.keys import Keys
from vllm_rocm._transformers.gguf.rope import rope_parameters, rotated_share
from vllm_rocm._transformers.gguf.sources import FileBlock, FileRows, Source, swapped

ModelSettings = dict[str, Any]  # As in config.json.
MtpTensor = tuple[str, tuple[int, ...], Source]  # A layer's name under `mtp`, and its weight's shape and source.

SIGMOID_GATING = 2  # As `expert_gating_func`.

# By a module's name within its layer. The gguf package's map can't be reversed, since it gives many for each tensor.
_STEMS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
    "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
}
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


class Described(NamedTuple):
    """What a file says of its model."""

    keys: Keys  # Those of its architecture.
    tensors: Mapping[str, FileTensor]
    layers: int  # Without the MTP layers.

    def any_layer_has(self, name: str) -> bool:
        return any(f"blk.{index}.{name}" in self.tensors for index in range(self.layers))

    @property
    def has_qkv_biases(self) -> bool:
        return self.any_layer_has("attn_q.bias") or self.any_layer_has("attn_qkv.bias")


class Wanted(NamedTuple):
    """One of the model's tensors, and the part of the file that has it."""

    module: str  # Within its layer.
    attribute: str
    shape: tuple[int, ...]  # Experts have their outputs as rows, however the module holds them.
    block: FileBlock
    config: Any
    stems: Mapping[str, str]

    def rows(self, stem: str, *shape: int) -> FileRows:
        """Of the file's weight or bias, whichever this is."""
        return self.block.rows(f"{stem}.{'bias' if self.attribute.endswith('bias') else 'weight'}", *shape)


def usual_source(wanted: Wanted) -> FileRows:
    if wanted.attribute == "gate_up_proj":
        return _gate_and_up(wanted)
    if wanted.attribute == "down_proj":
        return wanted.rows("ffn_down_exps", *wanted.shape)
    if wanted.attribute == "e_score_correction_bias":
        return wanted.rows("exp_probs_b", *wanted.shape)
    if wanted.module in _QKV and "attn_qkv.weight" in wanted.block:
        return _part_of_qkv(wanted)
    return wanted.rows(wanted.stems.get(wanted.module) or _STEMS[wanted.module], *wanted.shape)


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp's converter stores the models of one of its architectures.

    Attributes:
        settings: Gives the config. A key that it does not ask for is refused.
        source: Finds a tensor, and undoes what the converter did to it.
        stems: The file's names for modules, where they are not the usual ones.
        may_have_mtp: Whether a file of its own may hold a model's MTP layer.
        names_mtp_apart: Whether checkpoints have an MTP layer under `mtp`, and not as one more layer.
        mtp_extras: Gives what an MTP layer has beyond an ordinary layer's, where that is not the usual.
        is_spare: Whether a tensor for which the model has no place may be passed over.
        host_table: The file's name for the table that stays on the host.
        whole_config: Gives the config that holds the text model's, where transformers has no class for that alone.
        towers: That config's modules for images, which are left out.
        only_drafts: Whether it is an assistant, all of whose layers llama.cpp counts as MTP layers.
    """

    settings: Callable[[Described], ModelSettings]
    source: Callable[[Wanted], Source] = usual_source
    stems: Mapping[str, str] = field(default_factory=dict)
    may_have_mtp: bool = False
    names_mtp_apart: bool = False
    mtp_extras: Callable[[FileBlock, ModelSettings], Iterable[MtpTensor]] | None = None
    is_spare: Callable[[ModelSettings, str], bool] = lambda settings, name: False
    host_table: str = ""
    whole_config: Callable[[ModelSettings], ModelSettings] = lambda settings: settings
    towers: tuple[str, ...] = ()
    only_drafts: bool = False

    @property
    def mtp_count_setting(self) -> str:
        return "mtp_num_hidden_layers" if self.names_mtp_apart else "num_nextn_predict_layers"


def _gate_and_up(wanted: Wanted) -> FileRows:
    if "ffn_gate_up_exps.weight" in wanted.block:
        return wanted.rows("ffn_gate_up_exps", *wanted.shape)
    experts, rows, hidden = wanted.shape
    gate, up = (wanted.rows(f"ffn_{name}_exps", experts, rows // 2, hidden) for name in ("gate", "up"))
    return (gate + up).picked(swapped(2, experts))


def _part_of_qkv(wanted: Wanted) -> FileRows:
    config = wanted.config
    keys = config.num_key_value_heads * config.head_dim
    queries = config.num_attention_heads * config.head_dim * (2 if hasattr(config, "linear_key_head_dim") else 1)
    start = (0, queries, queries + keys)[_QKV.index(wanted.module)]
    return wanted.rows("attn_qkv", queries + 2 * keys, *wanted.shape[1:]).between(start, start + wanted.shape[0])


def usual_sizes(file: Described, model_type: str, *, intermediate_size: int = 0, kv_heads: int = 0) -> ModelSettings:
    """Without those of a head. The caller gives the sizes that differ between its layers."""
    keys = file.keys
    heads = keys.count("attention.head_count")
    return {
        "model_type": model_type,
        "vocab_size": FileBlock(file.tensors).tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "num_hidden_layers": file.layers,
        "max_position_embeddings": keys.size("context_length"),
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": intermediate_size or keys.size("feed_forward_length", 0, least=0),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads or keys.count("attention.head_count_kv", heads),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
    }


def usual_settings(file: Described, model_type: str, *, has_partial_rope: bool = False) -> ModelSettings:
    keys = file.keys
    settings = usual_sizes(file, model_type)
    heads = settings["num_attention_heads"]
    if heads % settings["num_key_value_heads"]:
        raise ValueError(f"its {heads} heads can't share {settings['num_key_value_heads']} heads of keys equally")
    head = keys.size("attention.key_length", settings["hidden_size"] // heads)
    keys.size("attention.value_length", head, least=head, most=head)
    rotated = keys.size("rope.dimension_count", head, least=2 if has_partial_rope else head, most=head)
    rope = rope_parameters(keys, file.tensors, rotated)
    if has_partial_rope:
        rope["partial_rotary_factor"] = rotated_share(rotated, head)
    return settings | {"head_dim": head, "rope_parameters": rope}


def expert_counts(file: Described, name: str) -> ModelSettings:
    """`name` is the config's for the number of experts."""
    experts = file.keys.count("expert_count")
    return {name: experts, "num_experts_per_tok": file.keys.size("expert_used_count", most=experts)}


def softmax_experts(file: Described, name: str) -> ModelSettings:
    """Their weights are a softmax over the chosen ones."""
    file.keys.expect("expert_gating_func", 1)
    file.keys.expect("expert_weights_norm", True)
    return expert_counts(file, name)


def expert_width(file: Described, stem: str = "ffn_down_exps") -> int:
    """Older files lack its key."""
    file.keys.ignore("expert_feed_forward_length", "expert_shared_feed_forward_length")
    return FileBlock(file.tensors).tensor(f"blk.{file.layers - 1}.{stem}.weight").shape[-1]


def window_and_rope(file: Described, settings: ModelSettings, period: int, theta: float) -> ModelSettings:
    """For a model that may have a window, and scales no RoPE there. `theta` is that RoPE's, unless a key gives it."""
    window = file.keys.size("attention.sliding_window", 0, least=0)
    local_rope = {"rope_type": "default", "rope_theta": file.keys.positive("rope.freq_base_swa", theta)}
    return {
        "sliding_window": window or settings["max_position_embeddings"],
        "layer_types": windowed_layers(file, period) if window else ["full_attention"] * file.layers,
        "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": local_rope},
    }


def windowed_layers(file: Described, period: int) -> list[str]:
    """The last layer of each period sees every token."""
    key = "attention.sliding_window_pattern"
    if file.keys.is_array(key):
        has_window = file.keys.numbers(key, file.layers)
    else:
        period = file.keys.size(key, period)
        has_window = [(index + 1) % period for index in range(file.layers)]
    return ["sliding_attention" if each else "full_attention" for each in has_window]
