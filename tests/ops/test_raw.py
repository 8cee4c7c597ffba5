"""The schemas, and living beside a library that defines the same names."""

import pytest
import torch

from tests.support import OPS, build_against_torch, run_python

SCHEMAS = """
LLMM1(Tensor in_a, Tensor in_b, int rows_per_block) -> Tensor
wvSplitK(Tensor in_a, Tensor in_b, Tensor? in_bias, int CuCount) -> Tensor
wvSplitKrc(Tensor in_a, Tensor in_b, Tensor? in_bias, int CuCount) -> Tensor
wvSplitKQ(Tensor in_a, Tensor in_b, Tensor? in_bias, Tensor! out_c, Tensor scale_a, Tensor scale_b, int CuCount) -> ()
wvSplitK_int4_g(Tensor in_a, Tensor in_b, Tensor in_scale, Tensor? in_zero_points, Tensor? in_bias, int CuCount, \
int group_size) -> Tensor
gemv_f16_rdna2(Tensor x, Tensor w, Tensor? bias) -> Tensor
rdna_gemm_smallm(Tensor x, Tensor w) -> Tensor
rms_norm(Tensor! out, Tensor input, Tensor weight, float epsilon) -> ()
fused_add_rms_norm(Tensor! input, Tensor! residual, Tensor weight, float epsilon) -> ()
gated_rms_norm(Tensor! out, Tensor input, Tensor z, Tensor weight, float epsilon, int activation) -> ()
""".strip().splitlines()


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.partition("(")[0])
def test_schemas_are_vllms(schema):
    assert str(getattr(OPS, schema.partition("(")[0]).default._schema) == str(
        torch._C.parse_schema(f"_rocm_C::{schema}")
    )


def test_the_names_that_vllm_owns_are_free():
    assert not hasattr(OPS, "paged_attention")


def test_vllm_can_register_its_fake_for_an_op_that_we_defined():
    code = """
import torch, vllm_rocm
op, meta = torch.ops._rocm_C.wvSplitK_int4_g, lambda *shape: torch.empty(shape, device="meta")
arguments = meta(24, 8), meta(2, 64), meta(24, 1), None, None, 1, 64
print(*op(*arguments).shape)
torch.library.register_fake("_rocm_C::wvSplitK_int4_g", lambda *_: meta(7), allow_override=False)
print(*op(*arguments).shape)
"""
    done = run_python(code)
    assert done.stdout == "2 24\n7\n", done.stderr


def build_foreign_library(folder):
    """Puts a `_rocm_C` in `folder` that defines vLLM's five ops. Its LLMM1 returns its first argument."""
    definitions = "".join(f'm.def("{schema}");' for schema in SCHEMAS[:5])
    source = f"""
#include <torch/csrc/stable/library.h>
static void first(StableIValue*, uint64_t, uint64_t) {{}}
STABLE_TORCH_LIBRARY(_rocm_C, m) {{ {definitions} }}
STABLE_TORCH_LIBRARY_IMPL(_rocm_C, CPU, m) {{ m.impl("LLMM1", first); }}
"""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ops.cpp").write_text(source)
    return build_against_torch(folder / "ops.cpp", folder / "_rocm_C.abi3.so")


def test_both_load_orders_beside_vllms_library(tmp_path):
    foreign = build_foreign_library(tmp_path / "vllm")
    (tmp_path / "vllm/__init__.py").write_text("raise AssertionError('vLLM itself is too slow to import')")
    steps = [f"torch.ops.load_library({str(foreign)!r})", "import vllm_rocm"]
    for order in (steps, steps[::-1]):
        code = "import torch; {}; {}; w = torch.ones(4, 8); ops = torch.ops._rocm_C; "
        code += "print(ops.LLMM1(w, w, 4) is w, hasattr(ops, 'gemv_f16_rdna2'))"
        done = run_python(code.format(*order), PYTHONPATH=str(tmp_path))
        assert done.stdout == "True True\n", done.stderr
