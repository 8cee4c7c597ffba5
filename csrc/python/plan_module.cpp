// vllm_rocm._plan: the arch table, and each subject's limits and planners. It needs neither torch nor a GPU.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "attention/plan.h"
#include "attention/tile_layouts.h"
#include "bandwidth/plan.h"
#include "deltanet/plan.h"
#include "gemm/plan.h"
#include "moe/plan.h"
#include "moe/routing_plan.h"
#include "norm/plan.h"
#include "torch/overlap.h"

namespace py = pybind11;
using namespace pybind11::literals;

// Python passes a torch.dtype, or its name.
template <>
struct pybind11::detail::type_caster<vllm_rocm::DType> {
  PYBIND11_TYPE_CASTER(vllm_rocm::DType, const_name("dtype"));

  bool load(handle source, bool) {
    const std::string name = py::str(source);
    const size_t index = vllm_rocm::index_of(vllm_rocm::kTorchNames, name.substr(name.rfind('.') + 1));
    value = std::min(static_cast<vllm_rocm::DType>(index), vllm_rocm::DType::kOther);
    return true;
  }
};

namespace vllm_rocm {
namespace {

using Launches = std::vector<PlannedLaunch>;

// The planners trust their input, and would divide by a size of zero.
void require_plannable(const UnsupportedReason& reason, std::initializer_list<int64_t> sizes) {
  if (reason) {
    throw py::value_error(*reason);
  }
  if (std::min(sizes) < 1) {
    throw py::value_error("an empty problem has no plan");
  }
}

void bind_platform(py::module_& module) {
  py::class_<Arch>(module, "Arch")
      .def_readonly("id", &Arch::id)
      .def_readonly("generation", &Arch::name)
      .def_readonly("wave", &Arch::wave)
      .def_readonly("lds_bytes", &Arch::lds_bytes)
      .def_readonly("compute_units", &Arch::compute_units)
      .def_readonly("separate_matrix_unit", &Arch::separate_matrix_unit)
      .def_readonly("simd_registers", &Arch::simd_registers)
      .def_readonly("max_waves_per_simd", &Arch::max_waves_per_simd)
      .def_readonly("cache_mib", &Arch::cache_mib)
      .def_readonly("machine_code_has_run", &Arch::machine_code_has_run)
      .def_readonly("vllm_has_wv_split_k", &Arch::vllm_has_wv_split_k)
      .def_readonly("refuses_wv_split_k", &Arch::refuses_wv_split_k)
      .def_property_readonly("has_matrix", [](const Arch& arch) { return arch.has_matrix(); })
      .def("with_compute_units", [](Arch arch, int count) {
        arch.compute_units = std::max(count, 1);
        return arch;
      });
  module.def("archs", [] { return std::vector<Arch>(std::begin(kArchs), std::end(kArchs)); });

  py::class_<PlannedLaunch>(module, "PlannedLaunch")
      .def_readonly("kernel", &PlannedLaunch::kernel)
      .def_readonly("detail", &PlannedLaunch::detail)
      .def_readonly("blocks", &PlannedLaunch::blocks)
      .def_readonly("splits", &PlannedLaunch::splits)
      .def_readonly("threads", &PlannedLaunch::threads)
      .def_readonly("lds_bytes", &PlannedLaunch::lds_bytes)
      .def_property_readonly("grid",
                             [](const PlannedLaunch& launch) {
                               const Grid grid = grid_of(launch);
                               return py::make_tuple(grid.x, grid.y, grid.z);
                             })
      .def("__repr__", [](const PlannedLaunch& launch) {
        return launch.kernel + (launch.detail.empty() ? "" : " ") + launch.detail;
      });

  py::class_<KernelDemand>(module, "KernelDemand")
      .def_readonly("kernel", &KernelDemand::kernel)
      .def_readonly("threads", &KernelDemand::threads)
      .def_readonly("lds_bytes", &KernelDemand::lds_bytes);
  module.def("demands", [](const Arch& arch) {
    std::vector<KernelDemand> all;
    for (const auto demands_on : {gemm_demands, norm_demands, attention_demands, moe_demands, routing_demands,
                                  deltanet_demands, bandwidth_demands}) {
      std::ranges::copy(demands_on(arch), std::back_inserter(all));
    }
    return all;
  });
}

void bind_overlap(py::module_& module) {
  // A tensor's address, element size, sizes and strides.
  using Layout = std::tuple<int64_t, int64_t, std::vector<int64_t>, std::vector<int64_t>>;
  module.def("overlap", [](const Layout& a, const Layout& b) {
    return overlap(std::make_from_tuple<TensorLayout>(a), std::make_from_tuple<TensorLayout>(b));
  });
  module.def("overlaps_itself", [](const Layout& a) { return overlaps_itself(std::make_from_tuple<TensorLayout>(a)); });
}

// A GEMM plan, with what follows from its arch and its problem.
struct BoundGemmPlan {
  Launches launches;
  int64_t choice;
  int k_tile;
  int weights_per_load;
  int weights_per_iteration;  // That one wave reads.
};

BoundGemmPlan bound(const Arch& arch, const GemmProblem& p, const GemmPlan& plan) {
  const GemmTile& tile = plan.tile();
  return {describe(plan, p), plan.choice.code(), k_tile_of(tile, arch, p.dtype), weights_per_load(tile, p.dtype),
          tile.rows * k_per_iteration(tile, arch, p.dtype)};
}

GemmOpId gemm_op_named(std::string_view name) {
  const auto op = std::ranges::find(kGemmOps, name, &GemmOp::name);
  if (op == std::end(kGemmOps)) {
    throw py::value_error(concat(name, " is not a GEMM op"));
  }
  return static_cast<GemmOpId>(op - std::begin(kGemmOps));
}

// LLMM1 and the dequantizer have one plan each. LLMM1's takes 4 rows a workgroup.
std::vector<BoundGemmPlan> gemm_plans(const Arch& arch, const GemmProblem& p) {
  require_plannable(gemm_unsupported(arch, p), {p.n, p.m, p.k});
  if (p.normed && !has_normed_kernel(arch, p)) {
    throw py::value_error("no kernel has the RMSNorm prologue for this problem");
  }
  if (p.op_id == kLlmm1) {
    return {{{describe(plan_llmm1(arch, p.m, p.k, 4), p.dtype)}, 4, 0, 0, 0}};
  }
  if (p.op().kind == GemmKind::kDequantize) {
    return {{{describe_dequantize(p)}, -1, 0, 0, 0}};
  }
  std::vector<BoundGemmPlan> plans;
  for (const GemmPlan& plan : gemm_candidates(arch, p)) {
    plans.push_back(bound(arch, p, plan));
  }
  return plans;
}

std::string_view op_name(const WeightFormat& format, GemmKind kind) { return kGemmOps[op_of(format, kind)].name; }

void bind_formats(py::module_& module) {
  py::class_<WeightFormat>(module, "WeightFormat")
      .def_readonly("id", &WeightFormat::id)
      .def_readonly("name", &WeightFormat::name)
      .def_readonly("weight_bits", &WeightFormat::weight_bits)
      .def_readonly("group_size", &WeightFormat::group_size)
      .def_property_readonly("block_size", [](const WeightFormat& format) { return limits_of(format).block_size; })
      .def_property_readonly("has_zero_points",
                             [](const WeightFormat& format) { return limits_of(format).has_zero_points; })
      .def_property_readonly("scale_dtype",
                             [](const WeightFormat& format) { return torch_name_of(limits_of(format).scale_dtype); })
      .def_property_readonly("product_op",
                             [](const WeightFormat& format) { return op_name(format, GemmKind::kProduct); })
      .def_property_readonly("fused_op", [](const WeightFormat& format) { return op_name(format, GemmKind::kFused); })
      .def_property_readonly(
          "dequantize_op",
          [](const WeightFormat& format) { return format.has_groups ? op_name(format, GemmKind::kDequantize) : ""; })
      .def("group_size_of", group_size_of);
  module.def("formats", [] { return std::vector(std::begin(Formats::kTraits), std::end(Formats::kTraits)); });
}

void bind_gemm(py::module_& module) {
  py::class_<GemmProblem>(module, "GemmProblem")
      .def(py::init([](std::string_view op, DType dtype, int64_t n, int64_t m, int64_t k, int w_alignment,
                       int64_t group_size, DType scale_dtype) {
             return GemmProblem{gemm_op_named(op), dtype, n, m, k, w_alignment, group_size, scale_dtype};
           }),
           "op"_a, "dtype"_a, "n"_a, "m"_a, "k"_a, "w_alignment"_a = 16, "group_size"_a = 0,
           "scale_dtype"_a = "float16")
      .def("fused",
           [](GemmProblem p, const std::array<int64_t, kMaxParts>& part_rows, bool gated, bool normed) {
             p.part_rows = part_rows;
             p.gated = gated;
             p.normed = normed;
             return p;
           })
      .def_property_readonly("op_id", [](const GemmProblem& p) { return static_cast<int>(p.op_id); });
  py::class_<BoundGemmPlan>(module, "GemmPlan")
      .def_readonly("launches", &BoundGemmPlan::launches)
      .def_readonly("choice", &BoundGemmPlan::choice)
      .def_readonly("k_tile", &BoundGemmPlan::k_tile)
      .def_readonly("weights_per_load", &BoundGemmPlan::weights_per_load)
      .def_readonly("weights_per_iteration", &BoundGemmPlan::weights_per_iteration);
  module.def("gemm_unsupported", gemm_unsupported);
  module.def("has_normed_kernel", has_normed_kernel);
  module.def("prefers_blas", prefers_blas);
  module.attr("MAX_SKINNY_TOKENS") = kMaxSkinnyTokens;
  module.def("gemm_plans", gemm_plans);
  module.def("gemm_plan_named", [](const Arch& arch, const GemmProblem& p, const std::string& name) {
    require_plannable(gemm_unsupported(arch, p), {p.n, p.m, p.k});
    if (p.op_id == kLlmm1 || name.starts_with("LLGemm1_kernel<")) {
      // The entry only says that LLMM1's one plan beat torch, and that plan is the default.
      return std::optional<BoundGemmPlan>();
    }
    const auto plan = gemm_plan_named(arch, p, name);
    return plan ? std::optional(bound(arch, p, *plan)) : std::nullopt;
  });
  module.def("llmm1_launches", [](const Arch& arch, const GemmProblem& p, int64_t rows_per_block) {
    return Launches{describe(plan_llmm1(arch, p.m, p.k, rows_per_block), p.dtype)};
  });
  py::class_<ByHeadProblem>(module, "ByHeadProblem").def(py::init<DType, int64_t, int64_t, int64_t, int64_t>());
  module.def("by_head_unsupported", by_head_unsupported);
  module.def("by_head_launch", plan_by_head);
  module.def("is_group_size", is_group_size);
}

void bind_moe(py::module_& module) {
  py::class_<MoeProblem>(module, "MoeProblem").def(py::init<GemmProblem, GemmProblem, int64_t, int64_t, bool>());
  module.def("moe_unsupported", moe_unsupported);
  module.def("moe_plans", [](const Arch& arch, const MoeProblem& p) {
    require_plannable(moe_unsupported(arch, p), {p.tokens()});
    std::vector<std::pair<int64_t, Launches>> plans;
    for (const MoePlan& plan : moe_candidates(arch, p)) {
      plans.emplace_back(plan.choice().code(), describe(arch, plan, p));
    }
    return plans;
  });
  py::class_<SelectProblem>(module, "SelectProblem")
      .def(py::init<DType, int64_t, int64_t, int64_t, int64_t, int64_t>());
  module.def("select_unsupported", select_unsupported);
  module.def("select_launch", plan_select);
  py::class_<RouterProblem>(module, "RouterProblem").def(py::init<DType, DType, int64_t, int64_t, int64_t>());
  module.def("router_unsupported", router_unsupported);
  module.def("router_launch", plan_router);
}

void bind_deltanet(py::module_& module) {
  py::class_<ConvProblem>(module, "ConvProblem").def(py::init<DType, int64_t, int64_t, int64_t, int64_t, int64_t>());
  module.def("conv_unsupported", conv_unsupported);
  module.def("conv_launch", plan_conv);
  py::class_<DeltaProblem>(module, "DeltaProblem")
      .def(py::init<DType, DType, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int, bool>());
  module.def("delta_unsupported", delta_unsupported);
  module.def("delta_launches",
             [](const Arch& arch, const DeltaProblem& p) { return describe(plan_delta(arch, p), p.dtype); });
}

void bind_norm(py::module_& module) {
  py::enum_<NormMode>(module, "NormMode")
      .value("PLAIN", NormMode::kPlain)
      .value("ADD", NormMode::kAdd)
      .value("GATED", NormMode::kGated);
  py::class_<NormProblem>(module, "NormProblem")
      .def(py::init<NormMode, DType, DType, int64_t, int64_t, bool, double>(), "mode"_a, "dtype"_a, "weight_dtype"_a,
           "rows"_a, "width"_a, "aligned"_a = true, "epsilon"_a = 0.0);
  module.def("norm_unsupported", norm_unsupported);
  module.def("norm_launches", [](const Arch& arch, const NormProblem& p) {
    require_plannable(norm_unsupported(p), {p.rows, p.width});
    return Launches{describe(plan_norm(arch, p))};
  });
}

void bind_attention(py::module_& module) {
  py::class_<CacheLayout>(module, "CacheLayout")
      .def(py::init<DType, int64_t, int64_t, int64_t, int64_t, int64_t, int, int64_t>(), "dtype"_a, "blocks"_a,
           "block_size"_a, "kv_heads"_a, "head"_a, "value_head"_a, "alignment"_a = 16, "max_stride"_a = 0);
  py::class_<AttentionProblem>(module, "AttentionProblem")
      .def(py::init<DType, CacheLayout, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, double>(),
           "dtype"_a, "cache"_a, "q_heads"_a, "sequences"_a, "tokens"_a, "max_queries"_a, "max_keys"_a,
           "table_blocks"_a, "window"_a = 0, "softcap"_a = 0.0);
  py::class_<WriteCacheProblem>(module, "WriteCacheProblem").def(py::init<DType, CacheLayout, int64_t, bool>());
  py::class_<RopeProblem>(module, "RopeProblem").def(py::init<DType, CacheLayout, int64_t, int64_t>());
  module.def("rope_unsupported", rope_unsupported);
  module.def("rope_launch", plan_rope);
  module.def("latent_rope_unsupported", latent_rope_unsupported);
  module.attr("MAX_ROPE_HEAD") = kRopeMaxHead;
  module.attr("MAX_VALUE_HEAD") = kMaxValueHead;
  module.def("head_size_unsupported", head_size_unsupported);
  module.def("attention_unsupported", attention_unsupported);
  module.def("write_cache_unsupported", write_cache_unsupported);
  module.def("attention_launches", [](const Arch& arch, const AttentionProblem& p) {
    require_plannable(attention_unsupported(p), {p.cache.kv_heads, p.sequences, p.tokens, p.max_queries});
    return describe(plan_attention(arch, p, arch.lds_bytes));
  });
  module.def("write_cache_launches", [](const WriteCacheProblem& p) {
    require_plannable(write_cache_unsupported(p), {p.tokens, p.cache.head});
    return Launches{describe(plan_write_cache(p))};
  });

  py::class_<AttentionTile>(module, "AttentionTile")
      .def_readonly("keys", &AttentionTile::keys)
      .def_readonly("k_buffers", &AttentionTile::k_buffers)
      .def_property_readonly("rows", [](const AttentionTile& tile) { return tile.shape.rows(); })
      .def_property_readonly("waves", [](const AttentionTile& tile) { return tile.shape.waves(); })
      .def_property_readonly("looks_ahead", [](const AttentionTile& tile) { return tile.shape.looks_ahead; })
      .def_property_readonly("lds_bytes", [](const AttentionTile& tile) { return tile.footprint.bytes; })
      .def_property_readonly("k_pitch", [](const AttentionTile& tile) { return tile.footprint.k_pitch; })
      .def_property_readonly("v_pitch", [](const AttentionTile& tile) { return tile.footprint.v_pitch; });
  module.def("key_tile_offset", [](const Arch& arch, int width, uint32_t key, uint32_t vector) {
    return tile_offset(tile_layout(arch, width, false), key, vector);
  });
  module.def("prefill_ladder", [](const Arch& arch, int head) { return attention_ladder(arch, head, false); });
  module.def("fit_prefill",
             [](const Arch& arch, int head, int64_t limit) { return fit_attention(arch, head, false, limit); });
  module.def("prefill_kernel", [](DType dtype, DType cache_dtype, int head, int keys) {
    return kernel_name(AttentionKernel{false, dtype, is_fp8(cache_dtype), width_of(head), keys});
  });
}

}  // namespace
}  // namespace vllm_rocm

PYBIND11_MODULE(_plan, module) {
  vllm_rocm::bind_platform(module);
  vllm_rocm::bind_overlap(module);
  vllm_rocm::bind_formats(module);
  vllm_rocm::bind_gemm(module);
  vllm_rocm::bind_moe(module);
  vllm_rocm::bind_deltanet(module);
  vllm_rocm::bind_norm(module);
  vllm_rocm::bind_attention(module);
}
