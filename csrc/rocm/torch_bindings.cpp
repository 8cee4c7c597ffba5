// Schemas and registration, and the few C functions that Python calls through ctypes.
//
// Loading it defines the ops in a private namespace only. vLLM has a _rocm_C of its own, and a second definition of a
// name aborts the process, so Python publishes there just the names that are missing.
#include <torch/csrc/stable/library.h>

#include <span>
#include <utility>

#include "attention/schemas.h"
#include "bandwidth/schemas.h"
#include "build_record.h"
#include "deltanet/schemas.h"
#include "gemm/schemas.h"
#include "hyper/schemas.h"
#include "moe/schemas.h"
#include "norm/schemas.h"
#include "platform/device.h"
#include "platform/launch_log.h"
#include "skinny_gemms.h"
#include "sparse/schemas.h"

namespace vllm_rocm {
namespace {

using torch::stable::detail::StableLibrary;

const Op kPublicOps[] = {
    {"LLMM1", "(Tensor in_a, Tensor in_b, int rows_per_block) -> Tensor", TORCH_BOX(&ops::LLMM1)},
    {"wvSplitK", "(Tensor in_a, Tensor in_b, Tensor? in_bias, int CuCount) -> Tensor", TORCH_BOX(&ops::wvSplitK)},
    {"wvSplitKrc", "(Tensor in_a, Tensor in_b, Tensor? in_bias, int CuCount) -> Tensor", TORCH_BOX(&ops::wvSplitKrc)},
    {"gemv_f16_rdna2", "(Tensor x, Tensor w, Tensor? bias) -> Tensor", TORCH_BOX(&ops::gemv_f16_rdna2)},
    {"rdna_gemm_smallm", "(Tensor x, Tensor w) -> Tensor", TORCH_BOX(&ops::rdna_gemm_smallm)},
    {"skinny_gemm", "(Tensor x, Tensor w, Tensor? bias) -> Tensor", TORCH_BOX(&ops::skinny_gemm)},
    {"wvSplitKQ",
     "(Tensor in_a, Tensor in_b, Tensor? in_bias, Tensor! out_c, Tensor scale_a, Tensor scale_b, int CuCount) -> ()",
     TORCH_BOX(&ops::wvSplitKQ)},
    {"wvSplitK_int4_g",
     "(Tensor in_a, Tensor in_b, Tensor in_scale, Tensor? in_zero_points, Tensor? in_bias, int CuCount, int "
     "group_size) -> Tensor",
     TORCH_BOX(&ops::wvSplitK_int4_g)},
    {"int4_dequantize", "(Tensor! out, Tensor w, Tensor scales, Tensor? zeros, int group_size) -> ()",
     TORCH_BOX(&ops::int4_dequantize)},
    {"rms_norm", "(Tensor! out, Tensor input, Tensor weight, float epsilon) -> ()", TORCH_BOX(&ops::rms_norm)},
    {"fused_add_rms_norm", "(Tensor! input, Tensor! residual, Tensor weight, float epsilon) -> ()",
     TORCH_BOX(&ops::fused_add_rms_norm)},
    {"gated_rms_norm", "(Tensor! out, Tensor input, Tensor z, Tensor weight, float epsilon, int activation) -> ()",
     TORCH_BOX(&ops::gated_rms_norm)},
    {"paged_flash_attention",
     "(Tensor! out, Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor cu_seqlens_q, Tensor "
     "seq_lens, int max_seqlen_q, int max_seqlen_k, float scale, bool causal, int window, float softcap, Tensor? "
     "sinks, Tensor? k_scale, Tensor? v_scale, int lds_limit=0) -> ()",
     TORCH_BOX(&ops::paged_flash_attention)},
    {"write_kv_cache",
     "(Tensor k, Tensor v, Tensor! k_cache, Tensor! v_cache, Tensor slot_mapping, Tensor? k_scale, Tensor? v_scale) -> "
     "()",
     TORCH_BOX(&ops::write_kv_cache)},
};

// Python does not publish these. Its own functions and the benchmarks call them.
const std::span<const Op> kPrivateOps[] = {kNormSchemas,     kGemmSchemas,   kAttentionSchemas, kMoeSchemas,
                                           kDeltanetSchemas, kSparseSchemas, kHyperSchemas,     kBandwidthSchemas};

// A registration lasts as long as its library object, so these are never freed.
StableLibrary& open_library(StableLibrary::Kind kind, const char* space, const char* key) {
  return *new StableLibrary(kind, space, key, __FILE__, __LINE__);
}

void register_op(const Op& op, const char* space, bool define) {
  if (define) {
    open_library(StableLibrary::Kind::FRAGMENT, space, nullptr).def(concat(op.name, op.signature).c_str());
  }
  // Both keys in every build, so that a tensor on the wrong device gets our message.
  for (const char* key : {"CPU", "CUDA"}) {
    open_library(StableLibrary::Kind::IMPL, space, key).impl(op.name, op.kernel);
  }
}

[[maybe_unused]] const bool kRegistered = [] {
  for (const Op& op : kPublicOps) {
    register_op(op, "_vllm_rocm", true);
  }
  for (const std::span<const Op> ops : kPrivateOps) {
    for (const Op& op : ops) {
      register_op(op, "_vllm_rocm", true);
    }
  }
  return true;
}();

}  // namespace
}  // namespace vllm_rocm

#pragma GCC visibility push(default)

// Puts our kernel behind _rocm_C::name, defining that name first if asked. Returns whether it did.
extern "C" bool vllm_rocm_publish(const char* name, bool define) {
  try {
    for (const vllm_rocm::Op& op : vllm_rocm::kPublicOps) {
      if (std::string_view(op.name) == name) {
        vllm_rocm::register_op(op, "_rocm_C", define);
        return true;
      }
    }
  } catch (const std::exception&) {
    // torch has printed the cause.
  }
  return false;
}

extern "C" const char* vllm_rocm_target() { return VLLM_ROCM_TARGET; }
extern "C" const char* vllm_rocm_built_archs() { return vllm_rocm::built_archs(); }
extern "C" const char* vllm_rocm_build_record() { return VLLM_ROCM_BUILD_RECORD; }

// Sets this thread's LogMode, and returns what was logged since the last call.
extern "C" const char* vllm_rocm_log_launches(int mode) {
  thread_local std::string taken;
  vllm_rocm::LaunchLog& log = vllm_rocm::launch_log();
  log.mode = static_cast<vllm_rocm::LogMode>(mode);
  taken = std::exchange(log.lines, {});
  return taken.c_str();
}

#pragma GCC visibility pop
