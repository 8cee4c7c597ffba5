// vllm_rocm._plan: the arch table and the planners, without torch or a GPU.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "plan/attention.h"
#include "plan/dense_ops.h"
#include "plan/llmm1.h"
#include "plan/norm.h"
#include "plan/read_limit.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace vllm_rocm {
namespace {

// A plan as Python sees it.
struct Plan : Geometry {
  std::string kernel;
  int64_t choice = -1;
  std::string detail;
  int64_t workspace_bytes = 0;
  int k_tile = 0, vector = 0;  // For int4: the weights under one scale, and in one load.
  int weights_a_round = 0;     // That one wave of a GEMM reads.
};

DType dtype_named(std::string_view name) {
  for (const DType dtype : {DType::kF16, DType::kBf16, DType::kF32, DType::kE4m3fn, DType::kE4m3fnuz}) {
    if (torch_name_of(dtype) == name) return dtype;
  }
  throw py::value_error(text("no kernel takes ", name));
}

DenseOpId dense_op_named(std::string_view name) {
  for (size_t id = 0; id < std::size(kDenseOps); ++id) {
    if (kDenseOps[id].name == name) return static_cast<DenseOpId>(id);
  }
  throw py::value_error(text(name, " is not a dense op"));
}

std::vector<Plan> described_candidates(const Arch& arch, const GemmProblem& problem) {
  std::vector<Plan> plans;
  for (const GemmPlan& plan : gemm_candidates(arch, problem)) {
    const GemmChoice& c = plan.choice;
    const GemmTile& tile = kGemmTiles[c.tile];
    plans.push_back(
        {plan.geometry, gemm_kernel_name(tile, problem.dtype), c.code(),
         text("k_waves=", 1 << c.k_waves_log2, " teams=", 1 << c.teams_log2, " slices=", 1 << c.slices_log2),
         plan.partial_floats * 4, k_tile_of(tile, arch), 8 * tile.words,
         tile.rows * round_length(tile, arch, problem.dtype)});
  }
  return plans;
}

std::vector<Plan> dense_plans(std::string_view op, const Arch& arch, std::string_view dtype_name, int n, int m, int k) {
  const DenseOpId id = dense_op_named(op);
  const DType dtype = dtype_named(dtype_name);
  if (const auto reason = dense_refusal(id, arch, dtype, n, m, k)) throw py::value_error(*reason);
  if (id != kLlmm1) return described_candidates(arch, {dtype, n, m, k, kDenseOps[id].dot_only});
  return {{plan_llmm1(arch, m, k, 4).geometry, template_name("LLGemm1_kernel", dtype, 4), -1, "rows_per_block=4"}};
}

std::vector<Plan> int4_plans(const Arch& arch, std::string_view dtype, int n, int m, int k, int group, int alignment) {
  if (n < 1 || n > kInt4MaxTokens || m < 1 || !is_int4_group(group, k)) throw py::value_error("no such int4 product");
  return described_candidates(arch, {dtype_named(dtype), n, m, k, false, group, alignment});
}

std::vector<Plan> fp8_plans(const Arch& arch, std::string_view dtype, int n, int m, int k) {
  if (n < 1 || n > kFp8MaxTokens || m < 1 || k < 1) throw py::value_error("no such fp8 product");
  return described_candidates(arch, {dtype_named(dtype), n, m, k});
}

Plan norm_plan(const Arch& arch, int mode, std::string_view dtype, std::string_view weight_dtype, int64_t rows,
               int width, bool aligned) {
  if (mode < 0 || mode > 2 || rows < 1 || width < 1) throw py::value_error("no such norm");
  const NormProblem p{static_cast<NormMode>(mode), dtype_named(dtype), dtype_named(weight_dtype), rows, width, aligned};
  const NormPlan plan = plan_norm(arch, p);
  return {plan.geometry, norm_kernel_name(plan.variant, p.mode, p.dtype, p.weight_dtype), -1,
          text("lanes=", plan.lanes)};
}

std::vector<KernelDemand> demands(const Arch& arch) {
  std::vector<KernelDemand> all;
  for (const auto& family :
       {gemm_demands(arch), llmm1_demands(arch), norm_demands(arch), attention_demands(arch), read_demands()})
    all.insert(all.end(), family.begin(), family.end());
  return all;
}

void bind_archs(py::module_& module) {
  py::class_<Arch>(module, "Arch")
      .def_readonly("id", &Arch::id)
      .def_readonly("family", &Arch::name)
      .def_readonly("wave", &Arch::wave)
      .def_readonly("lds_bytes", &Arch::lds_bytes)
      .def_readonly("compute_units", &Arch::compute_units)
      .def_property_readonly("has_matrix", [](const Arch& arch) { return has_matrix(arch); })
      .def_property_readonly("is_nvidia", [](const Arch& arch) { return is_nvidia(arch); })
      .def("with_compute_units", [](Arch arch, int count) { return arch.compute_units = std::max(count, 1), arch; });
  module.def("archs", [] { return std::vector<Arch>(std::begin(kArchs), std::end(kArchs)); });
}

// The launches of one call.
std::vector<Plan> attention_plans(const Arch& arch, std::string_view dtype, bool fp8_cache, int head, int q_heads,
                                  int kv_heads, int sequences, int64_t tokens, int64_t most_queries,
                                  int64_t most_keys) {
  if (std::min<int64_t>({kv_heads, q_heads, sequences, tokens, most_queries}) < 1 || q_heads % kv_heads)
    throw py::value_error("no such attention");
  const AttentionPlan plan =
      plan_attention(arch, {head, q_heads, kv_heads, sequences, tokens, most_queries, most_keys}, arch.lds_bytes);
  std::vector<Plan> plans;
  for (const bool decode : {false, true}) {
    if (const auto& launch = decode ? plan.decode : plan.prefill) {
      plans.push_back({launch->geometry,
                       attention_kernel_name(decode, dtype_named(dtype), fp8_cache, head, launch->tile.keys), -1,
                       text("rows=", launch->tile.shape.rows(), " k_buffers=", launch->tile.k_buffers,
                            " slices=", launch->geometry.slices)});
    }
  }
  if (plan.merge) plans.push_back({*plan.merge, "merge_attention", -1, "", plan.partial_floats * 4});
  return plans;
}

void bind_attention(py::module_& module) {
  py::class_<AttentionTile>(module, "AttentionTile")
      .def_readonly("keys", &AttentionTile::keys)
      .def_readonly("k_buffers", &AttentionTile::k_buffers)
      .def_property_readonly("rows", [](const AttentionTile& tile) { return tile.shape.rows(); })
      .def_property_readonly("waves", [](const AttentionTile& tile) { return tile.shape.waves(); })
      .def_property_readonly("lds_bytes", [](const AttentionTile& tile) { return tile.footprint.bytes; })
      .def_property_readonly("k_pitch", [](const AttentionTile& tile) { return tile.footprint.k_pitch; })
      .def_property_readonly("v_pitch", [](const AttentionTile& tile) { return tile.footprint.v_pitch; });
  module.def("attention_ladder", [](const Arch& arch, int head) { return attention_ladder(arch, head, false); });
  module.def("fit_attention",
             [](const Arch& arch, int head, int64_t limit) { return fit_attention(arch, head, false, limit); });
  module.def("prefill_kernel", [](std::string_view dtype, bool fp8_cache, int head, int keys) {
    return attention_kernel_name(false, dtype_named(dtype), fp8_cache, head, keys);
  });
  module.def("attention_plans", attention_plans);
}

void bind_plans(py::module_& module) {
  py::class_<Plan>(module, "Plan")
      .def_readonly("kernel", &Plan::kernel)
      .def_readonly("choice", &Plan::choice)
      .def_readonly("detail", &Plan::detail)
      .def_readonly("blocks", &Plan::blocks)
      .def_readonly("slices", &Plan::slices)
      .def_readonly("threads", &Plan::threads)
      .def_readonly("lds_bytes", &Plan::lds_bytes)
      .def_readonly("workspace_bytes", &Plan::workspace_bytes)
      .def_readonly("weights_a_round", &Plan::weights_a_round)
      .def_readonly("k_tile", &Plan::k_tile)
      .def_readonly("vector", &Plan::vector)
      .def_property_readonly("grid",
                             [](const Plan& plan) {
                               const Grid grid = grid_of(plan);
                               return py::make_tuple(grid.x, grid.y, grid.z);
                             })
      .def("__repr__", [](const Plan& plan) { return plan.kernel + " " + plan.detail; });
  py::class_<KernelDemand>(module, "KernelDemand")
      .def_readonly("kernel", &KernelDemand::kernel)
      .def_readonly("threads", &KernelDemand::threads)
      .def_readonly("lds_bytes", &KernelDemand::lds_bytes);
  module.def("demands", demands);

  module.def("dense_op_number", [](std::string_view op) { return static_cast<int>(dense_op_named(op)); });
  module.def("dense_refusal",
             [](std::string_view op, const Arch& arch, std::string_view dtype, int64_t n, int64_t m, int64_t k) {
               return dense_refusal(dense_op_named(op), arch, dtype_named(dtype), n, m, k);
             });
  module.def("dense_plans", dense_plans);
  module.def("int4_plans", int4_plans);
  module.def("fp8_plans", fp8_plans);
  module.def("is_int4_group", is_int4_group);
  module.def("norm_plan", norm_plan);
}

}  // namespace
}  // namespace vllm_rocm

PYBIND11_MODULE(_plan, module) {
  vllm_rocm::bind_archs(module);
  vllm_rocm::bind_plans(module);
  vllm_rocm::bind_attention(module);
}
