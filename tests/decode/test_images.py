"""Prompts with images, and what families do with the tokens that mark them."""

import copy

import pytest
import torch

import vllm_rocm
from tests.decode.cases import dequantized
from tests.decode.image_cases import IMAGE, IMAGE_CASES, VIDEO, image_model, image_prompt
from tests.generation import RETURN_ALL, assert_as_accurate, by_layer, fused, prompt

TEXT_ONLY = {"suppress_tokens": [IMAGE, VIDEO]}


def passes_of(case):
    """Text and images take turns where an image's tokens see ahead."""
    return 3 if case in ("gemma4", "gemma4_unified") else 1


@pytest.mark.parametrize("int4", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["dense", "int4"])
@pytest.mark.parametrize("case", IMAGE_CASES)
def test_logits_are_stocks(one_backend, case, int4):
    stock = image_model(case, one_backend.device)
    model = vllm_rocm.accelerate(copy.deepcopy(stock), int4=int4)
    ids, options = image_prompt(case, one_backend.device)
    output = fused(model, ids, 4, passes_of(case), **options, **TEXT_ONLY)
    assert_as_accurate(output, dequantized(model, stock), **options, **TEXT_ONLY)


def test_images_and_a_video_in_chunks_feed_the_first_layers(one_backend):
    stock = image_model("qwen3_vl", one_backend.device)
    ids = torch.tensor([[5, *[IMAGE] * 6, 6, *[VIDEO] * 2, 7]], device=one_backend.device)
    inputs = {
        "pixel_values": torch.randn(24, 24),
        "image_grid_thw": torch.tensor([[1, 4, 6]]),
        "pixel_values_videos": torch.randn(8, 24),
        "video_grid_thw": torch.tensor([[1, 2, 4]]),
        "mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO),
    }
    options = {name: each.to(ids.device) for name, each in inputs.items()} | TEXT_ONLY
    output = fused(vllm_rocm.accelerate(copy.deepcopy(stock)), ids, 3, 3, prefill_chunk_size=4, **options)
    assert_as_accurate(output, stock, **options)


@pytest.mark.parametrize("case", ["gemma4 small", "muse_glimmer"])
def test_a_mark_with_no_image_is_looked_up_as_stock_does(one_backend, case):
    stock = image_model(case, one_backend.device)
    ids = prompt(one_backend.device).index_fill(1, torch.tensor([2], device=one_backend.device), VIDEO)
    output = fused(vllm_rocm.accelerate(copy.deepcopy(stock)), ids, 3, sequence_bias=[[[IMAGE], 100.0]])
    assert (output.sequences[0, -3:] == IMAGE).all()
    assert_as_accurate(output, stock)


def test_an_image_that_sees_beyond_a_window_takes_the_models_own_prompt(one_backend):
    stock = image_model("gemma4_unified", one_backend.device, sliding_window=4)
    ids, options = image_prompt("gemma4_unified", one_backend.device)
    with vllm_rocm.trace() as calls:
        output = vllm_rocm.accelerate(copy.deepcopy(stock)).generate(ids, max_new_tokens=3, **options, **RETURN_ALL)
    assert by_layer(calls) == ["an image has more tokens than a sliding window"]
    assert_as_accurate(output, stock, **options)
