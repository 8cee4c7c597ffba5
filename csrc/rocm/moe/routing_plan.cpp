#include "moe/routing_plan.h"

namespace vllm_rocm {

UnsupportedReason select_unsupported(const SelectProblem& p) {
  if (const auto reason = dtype_reason("logits", p.dtype, {DType::kF16, DType::kBf16, DType::kF32})) {
    return concat("select_experts: ", *reason);
  }
  if (p.experts < 1 || p.experts > kMaxRoutedExperts || p.tokens > kMaxExtent) {
    return concat("select_experts: logits has shape [", p.tokens, ", ", p.experts,
                  "]; expected up to 2^30 tokens and 1 to ", kMaxRoutedExperts, " experts");
  }
  if (p.groups < 1 || p.experts % p.groups || p.top_groups < 1 || p.top_groups > p.groups) {
    return concat("select_experts: it is to keep ", p.top_groups, " of ", p.groups,
                  " groups; expected one or more of a number that divides the ", p.experts, " experts");
  }
  if (const int64_t kept = p.experts / p.groups * p.top_groups; p.top_k < 1 || p.top_k > kept) {
    return concat("select_experts: top_k is ", p.top_k, "; expected 1 to ", kept);
  }
  return std::nullopt;
}

PlannedLaunch plan_select(const Arch& arch, int64_t tokens, int64_t experts) {
  const int threads = static_cast<int>(ceil_div(experts, arch.wave)) * arch.wave;
  return {{tokens, 1, threads, 2 * 4 * threads}, "select_experts"};
}

UnsupportedReason router_unsupported(const RouterProblem& p) {
  UnsupportedReason reason = dtype_reason("x", p.dtype, {DType::kF16, DType::kBf16});
  reason = reason ? reason : dtype_reason("w", p.weight_dtype, {p.dtype, DType::kF32});
  if (reason) {
    return concat("route_tokens: ", *reason);
  }
  if (p.tokens > kMaxGridYZ) {
    return concat("route_tokens: x has ", p.tokens, " tokens; expected at most ", kMaxGridYZ);
  }
  if (p.experts < 1 || p.experts > kMaxRoutedExperts || p.width < 1 || p.width > kMaxExtent || p.width % 8) {
    return concat("route_tokens: w has shape [", p.experts, ", ", p.width, "]; expected 1 to ", kMaxRoutedExperts,
                  " rows of a multiple of 8 up to 2^30");
  }
  return std::nullopt;
}

std::vector<PlannedLaunch> plan_router(const Arch& arch, const RouterProblem& p) {
  const PlannedLaunch select = plan_select(arch, p.tokens, p.experts);
  const int threads = std::max(kMinRouterThreads, p.chooses() ? select.threads : 0);
  const Geometry geometry{ceil_div(p.rows(), kFewRows), static_cast<int>(p.tokens), threads, 4 * (2 * threads + 1)};
  std::vector<PlannedLaunch> launches{{geometry, template_name("router_logits", p.dtype, name_of(p.weight_dtype))}};
  if (!p.chooses()) {
    launches.push_back(select);
  }
  return launches;
}

std::vector<KernelDemand> routing_demands(const Arch& arch) {
  std::vector<KernelDemand> demands{plan_select(arch, 1, kMaxRoutedExperts).demand()};
  for (const DType dtype : {DType::kF16, DType::kBf16}) {
    for (const DType weight_dtype : {dtype, DType::kF32}) {
      demands.push_back(plan_router(arch, {dtype, weight_dtype, 1, kMaxRouterThreads, 8, false, 1})[0].demand());
    }
  }
  return demands;
}

}  // namespace vllm_rocm
