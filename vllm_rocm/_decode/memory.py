"""Says how many tokens would have fitted, when memory has run out."""

import os

import torch

from vllm_rocm._decode.cache.model_cache import GROWTH_SHARE, ModelCache, room_for
from vllm_rocm._decode.prompt import CHUNK_BYTES
from vllm_rocm._ops.gemm.quantized import SLAB_ELEMENTS

_PASS_BYTES = CHUNK_BYTES + 2 * SLAB_ELEMENTS


def is_out_of_memory(error: BaseException) -> bool:
    """torch's stable C++ interface can't raise its OutOfMemoryError, so our ops say so in words."""
    return isinstance(error, torch.OutOfMemoryError) or (type(error) is RuntimeError and "out of memory" in str(error))


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device)) - torch.cuda.memory_reserved(device)
    return min(free, allowed)


def tokens_that_fit(cache: ModelCache) -> int | None:
    """For each sequence, beside the memory of a pass. It is None if no layer keeps all of its keys."""
    sizes = [layer.place_bytes for layer in cache.paged if not layer.window]
    if not sizes:
        return None
    room = free_bytes(cache.device) + sum(layer.places * layer.place_bytes for layer in cache.paged)
    room -= sum(2 * layer.window * layer.place_bytes for layer in cache.paged if layer.window)
    room -= sum(state.nbytes for layer in cache.recurrent for state in layer.states) * cache.is_users
    # One layer is held twice while it grows.
    places = (room - _PASS_BYTES) // (sum(sizes) + max(sizes))
    least_growth = room_for(0, sum(layer.place_bytes for layer in cache.paged))
    return max(min(int(places / (1 + GROWTH_SHARE)), places - least_growth), 0)


def out_of_memory(cache: ModelCache, wanted: int) -> torch.OutOfMemoryError:
    if cache.is_users:
        cache.release_spare_places()
    fitting = tokens_that_fit(cache)
    sentences = [
        f"vllm_rocm ran out of memory on {cache.device} at {wanted} tokens in each of {cache.sequences} sequences"
    ]
    if fitting is not None:
        sentences.append(f"About {min(fitting, wanted - 1)} would fit")
    if cache.is_users:
        sentences.append(f"The cache holds {cache.length}, and can be continued")
    return torch.OutOfMemoryError(". ".join(sentences))
