"""Builds a model's MTP layer, for which transformers' own model has no place.

Loading leaves its tensors in the host's memory. They go to the card with the first call that drafts.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._decode.blocks.mtp import MtpStem, StreamsStem
from vllm_rocm._decode.forward import Decoder
from vllm_rocm._decode.layers.hyper import HyperLayer
from vllm_rocm._decode.workspace import Workspace
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.text import one_line
from vllm_rocm._transformers.checkpoint import skipped
from vllm_rocm._transformers.checkpoint.configs import read_config
from vllm_rocm._transformers.checkpoint.folders import Folder
from vllm_rocm._transformers.checkpoint.stored import stored_tensors, weight_files
from vllm_rocm._transformers.checkpoint.stored_experts import LAYERS
from vllm_rocm._transformers.generate.describe.leaves import norm_of, projection_of
from vllm_rocm._transformers.generate.describe.mlp import require_expert_kernels
from vllm_rocm._transformers.generate.describe.model import MtpNames
from vllm_rocm._transformers.generate.describe.streams import last_mix, stream_norm
from vllm_rocm._transformers.generate.families import FAMILIES
from vllm_rocm._transformers.generate.fused_model import FusedModel
from vllm_rocm._transformers.gguf.locations import is_gguf
from vllm_rocm._transformers.layers.experts import PROJECTIONS, sizes_of, swap_experts
from vllm_rocm._transformers.layers.linears import swap_linears
from vllm_rocm._transformers.layers.norms import swap_norms
from vllm_rocm._transformers.layers.slots import Slot
from vllm_rocm._transformers.settings import KEPT_MTP
from vllm_rocm._weights.block.weight import BlockWeight, stacked
from vllm_rocm._weights.quantized import with_tiles_joined

Values = dict[str, Any]  # Tensors by their keys, and quantized weights by their layers' names.


class MtpModule(nn.Module):
    """Its parts have the names that `MtpNames` has for them."""

    def __init__(self, body: Any, has_experts: bool) -> None:
        super().__init__()
        config = copy.deepcopy(body.config)
        index = config.num_hidden_layers
        has_streams = hasattr(body, "hyper_connection_mixer")
        if getattr(config, "layer_types", None):
            config.layer_types = [*config.layer_types[:index], "indexed_attention" if has_streams else "full_attention"]
        if hasattr(config, "mlp_only_layers"):
            config.mlp_only_layers = [] if has_experts else [index]
            config.decoder_sparse_step = 1
        if getattr(config, "mlp_layer_types", None):
            config.mlp_layer_types = [*config.mlp_layer_types[:index], "sparse" if has_experts else "dense"]
        if hasattr(config, "first_k_dense_replace"):
            config.first_k_dense_replace = 0 if has_experts else index + 1
        self.layer = type(body.layers[-1])(config, index)
        norm = body.hyper_connection_mixer.hc_norm if has_streams else body.norm
        norm_class = getattr(norm, "_original", type(norm))
        width = config.hidden_size
        self.embedding_norm = norm_class(width, eps=config.rms_norm_eps)
        self.projection = nn.Linear(width if has_streams else 2 * width, width, bias=False)
        if has_streams:
            self.hidden_norm = norm_class(config.hc_count * width, width, config.rms_norm_eps)
            self.hidden_projection = nn.Linear(width, width, bias=False)
            self.last_norm = type(body.hyper_connection_mixer)(config, use_combine=False)
        else:
            self.hidden_norm = copy.deepcopy(self.embedding_norm)
            self.last_norm = copy.deepcopy(self.embedding_norm)

    def described(self, fused: FusedModel) -> Decoder:
        """It shares the model's embeddings and its head."""
        width = len(fused.decoder.like)
        layer = fused.family.layer(self.layer, self.layer.self_attn.config)
        decoder = fused.decoder._replace(layers=(layer,))
        embedding_norm = norm_of(self.embedding_norm, width)
        projection = projection_of(self.projection)
        if not isinstance(layer, HyperLayer):
            stem = MtpStem(embedding_norm, norm_of(self.hidden_norm, width), projection)
            return decoder._replace(last_norm=norm_of(self.last_norm, width), stem=stem)
        hidden_norm = stream_norm(self.hidden_norm, self.last_norm)
        by_stream = StreamsStem(embedding_norm, hidden_norm, projection, projection_of(self.hidden_projection))
        return decoder._replace(last_norm=last_mix(self.last_norm), stem=by_stream)


def has_loaded_mtp(model: Any) -> bool:
    names = FAMILIES[model.config.model_type].mtp
    if names is None:
        return False
    projection = _start_of(model, names) + names.projection
    return any(key.startswith(projection) for key in skipped.all_kept_by(model))


def mtp_workspace(model: Any, fused: FusedModel) -> Workspace:
    """Raises UnsupportedError if the model has no such layer that the decoder can run."""
    like = fused.decoder.like
    module = vars(model).get(KEPT_MTP)
    if isinstance(module, str):  # An earlier call found the layer damaged.
        raise UnsupportedError(module)
    if module is None or (module.hidden_norm.weight.dtype, module.hidden_norm.weight.device) != (
        like.dtype,
        like.device,
    ):
        try:
            module = vars(model)[KEPT_MTP] = _built(model, fused, like)
        except (OSError, ValueError, torch.OutOfMemoryError) as error:
            reason = one_line(f"the model's MTP layer can't be loaded: {error}")
            if isinstance(error, ValueError) and has_loaded_mtp(model):
                vars(model)[KEPT_MTP] = reason
            raise UnsupportedError(reason) from None
    if fused.mtp is None or fused.mtp[0] is not module:
        decoder = module.described(fused)
        require_expert_kernels(decoder, fused.card)
        fused.mtp = module, Workspace(decoder)
    return fused.mtp[1]


def release_mtp(model: Any, fused: FusedModel) -> None:
    vars(model).pop(KEPT_MTP, None)
    fused.mtp = None


def _start_of(model: Any, names: MtpNames) -> str:
    return names.start.format(model.config.get_text_config().num_hidden_layers)


def _built(model: Any, fused: FusedModel, like: Tensor) -> MtpModule:
    names = fused.family.mtp
    assert names is not None
    start = _start_of(model, names)
    values = skipped.all_kept_by(model) if has_loaded_mtp(model) else _read(model.config.name_or_path, start)
    # Some GGUF files leave out a last norm that is the model's own.
    values = {f"{start}{names.last_norm}.weight": like} | values
    with torch.device("meta"):
        module = MtpModule(fused.body, any(key.startswith(f"{start}{names.layer}mlp.experts.") for key in values))
    for key, blank in module.state_dict().items():
        part, _, rest = key.partition(".")
        stem = getattr(names, part).removesuffix(".")
        _install(module, key, blank, values, f"{start}{stem}.{rest}" if stem else start + rest, like)
    swap_linears(module)
    swap_norms(module)
    swap_experts(module)
    return module.eval().requires_grad_(False)


def _read(name: str, start: str) -> Values:
    """For a model that transformers loaded. It reads the layer from the checkpoint again too."""
    if not name or is_gguf(name):
        raise ValueError("it came with none")
    folder = Folder(name)
    with stored_tensors(weight_files(folder, read_config(folder).model)) as stored:
        return {key: tensor.read() for key, tensor in stored.items() if key.startswith(start)}


def _install(module: MtpModule, key: str, blank: Tensor, values: Values, stored_key: str, like: Tensor) -> None:
    path, _, attribute = key.rpartition(".")
    owner = module.get_submodule(path)
    value = values.get(stored_key, values.get(stored_key.removesuffix(".weight")))
    if value is None and attribute in PROJECTIONS:
        value = _stacked_experts(values, stored_key, sizes_of(owner)[0])
    if value is None:
        raise ValueError(f"the checkpoint has no tensor {stored_key} in a form that is supported")
    is_tensor = isinstance(value, Tensor)
    if value.shape not in (blank.shape, (blank.shape[:-1].numel(), blank.shape[-1])):
        raise ValueError(f"{stored_key} has shape {list(value.shape)}; expected {list(blank.shape)}")
    if is_tensor and (not value.is_floating_point() or value.element_size() == 1):
        raise ValueError(f"{stored_key} is quantized in a form that is unsupported for this layer")
    if not is_tensor:
        Slot(owner, attribute).install(copy.deepcopy(value).to(like.device))
    elif attribute in owner._buffers:
        owner._buffers[attribute] = value.to(like.device, blank.dtype)
    else:
        owner._parameters[attribute] = nn.Parameter(value.to(like).view(blank.shape), requires_grad=False)


def _stacked_experts(values: Values, key: str, experts: int) -> Any:
    """From a checkpoint in which each expert has layers of its own."""
    prefix, _, projection = key.rpartition(".")
    for layers in LAYERS[projection]:
        stems = [f"{prefix}.{expert}.{layer}" for expert in range(experts) for layer in layers]
        if all(stem in values for stem in stems):
            weights = [values[stem] for stem in stems]
            are_blocks = all(isinstance(weight, BlockWeight) for weight in weights)
            return stacked(weights) if are_blocks else with_tiles_joined(weights)
        parts = [values[f"{stem}.weight"] for stem in stems if f"{stem}.weight" in values]
        if len(parts) == len(stems) and len({(part.shape, part.dtype) for part in parts}) == 1:
            return torch.cat(parts)
    return None
