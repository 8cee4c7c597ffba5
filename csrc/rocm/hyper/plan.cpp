#include "hyper/plan.h"

#include "gemm/block/plan.h"

namespace vllm_rocm {
namespace {

constexpr int kMinDownWaves = 4;

// Each workgroup is as wide as a stream.
PlannedLaunch stream_launch(std::string_view kernel, int64_t workgroups, const Arch& arch, const StreamsProblem& p) {
  const int waves = static_cast<int>(ceil_div(p.width / 8, arch.wave));
  return {{workgroups, 1, waves * arch.wave, stream_lds_bytes(waves)}, template_name(kernel, p.dtype)};
}

std::string product_name(std::string_view product, const WeightFormat& format, DType dtype, int span) {
  return template_name(concat("hyper_", product, "_", kernels_of(format).name), dtype, span);
}

int64_t up_steps(const ConnectionProblem& p) { return ceil_div(p.up.k, kStepColumns); }

}  // namespace

int hyper_span_of(const GemmProblem& p) { return p.op().format.is_quantized() ? span_of(p) : kStepColumns; }

UnsupportedReason streams_unsupported(const StreamsProblem& p) {
  if (auto reason = dtype_reason("the input", p.dtype, {DType::kF16, DType::kBf16})) {
    return reason;
  }
  if (p.width < 8 || p.width % 8 || p.width > kMaxStreamWidth) {
    return concat("a stream has ", p.width, " elements; expected a positive multiple of 8 up to ", kMaxStreamWidth);
  }
  if (p.streams < 1 || p.streams > kMaxGridYZ || p.tokens > kMaxExtent / std::max(p.streams, p.width / 8)) {
    return concat("there are ", p.tokens, " tokens of ", p.streams, " streams; expected 1 to ", kMaxGridYZ,
                  " streams, and up to 2^30 of them and 2^33 elements of each");
  }
  return std::nullopt;
}

UnsupportedReason mix_unsupported(const StreamsProblem& p, bool has_inject) {
  if (has_inject && p.streams > kStreamSums) {
    return concat("inject has ", p.streams, " rows; expected at most ", kStreamSums);
  }
  return streams_unsupported(p);
}

UnsupportedReason connection_unsupported(const Arch& arch, const ConnectionProblem& p) {
  if (auto reason = streams_unsupported(p.streams)) {
    return reason;
  }
  if (p.streams.tokens > kMaxHyperTokens) {
    return concat("there are ", p.streams.tokens, " tokens; expected at most ", kMaxHyperTokens);
  }
  if (p.streams.width % kTileRows) {
    return concat("a stream has ", p.streams.width, " elements; expected a multiple of ", kTileRows);
  }
  for (const GemmProblem* product : {&p.down, &p.up}) {
    if (auto reason = gemm_unsupported(arch, *product)) {
      return reason;
    }
    if (!has_hyper_kernels(kernels_of(product->op().format), hyper_span_of(*product))) {
      return concat("a scale covers ", product->group_size, " columns; expected at least ", kChunkColumns);
    }
  }
  if (p.streams.streams * up_steps(p) > kMaxUpWaves) {
    return concat("there are ", p.streams.streams, " streams and a rank of ", p.up.k, "; expected their product to be ",
                  kMaxUpWaves * kStepColumns, " at most, with the rank rounded up to a multiple of ", kStepColumns);
  }
  return std::nullopt;
}

UnsupportedReason dilated_conv_unsupported(const DilatedConvProblem& p) {
  if (auto reason = dtype_reason("inputs", p.dtype, {DType::kF16, DType::kBf16})) {
    return reason;
  }
  const bool are_small = std::max({p.tokens, p.sequences, p.channels, p.history}) <= kMaxExtent;
  if (p.channels < 1 || !are_small || plan_dilated_conv(p).blocks > kMaxExtent) {
    return concat("there are ", p.tokens, " tokens, ", p.sequences, " sequences, ", p.channels,
                  " channels and a history of ", p.history, "; expected a channel, and up to 2^30 workgroups");
  }
  return std::nullopt;
}

PlannedLaunch plan_stream_norm(const Arch& arch, const StreamsProblem& p) {
  return stream_launch("stream_norm", p.tokens * p.streams, arch, p);
}

PlannedLaunch plan_ngram_gate(const Arch& arch, const StreamsProblem& p) {
  return stream_launch("ngram_gate", p.tokens * p.streams, arch, p);
}

PlannedLaunch plan_stream_silu(const StreamsProblem& p) {
  return {{ceil_div(p.tokens * (p.width / 8), kSiluThreads), 1, kSiluThreads, 0},
          template_name("stream_silu", p.dtype)};
}

PlannedLaunch plan_mix_streams(const Arch& arch, const StreamsProblem& p) {
  return stream_launch("mix_streams", p.tokens, arch, p);
}

PlannedLaunch plan_dilated_conv(const DilatedConvProblem& p) {
  const int64_t tiles = p.sequences + p.has_result * ceil_div(p.tokens, kDilatedConvTokens);
  return {{tiles * ceil_div(p.channels, kDilatedConvThreads), 1, kDilatedConvThreads, 0},
          template_name("dilated_conv", p.dtype)};
}

ConnectionPlan plan_connection(const Arch& arch, const ConnectionProblem& p) {
  const auto [dtype, tokens, streams, width] = p.streams;
  const int token_tiles = static_cast<int>(ceil_div(tokens, kHyperTokens));
  const int row_tiles = static_cast<int>(ceil_div(p.down.m, kTileRows)) + p.has_inject;
  // The largest workgroup fills a compute unit. Where the card has too few of those for one token, each has fewer
  // waves, which take more steps. More waves that leave the busiest as many steps gain nothing.
  const int largest = kMaxDownThreads / arch.wave;
  const int64_t room = int64_t{arch.compute_units} * largest / (row_tiles * streams);
  const int64_t most = std::clamp<int64_t>(room, kMinDownWaves, largest);
  const int64_t steps = ceil_div(width, kStepColumns);
  const int waves = static_cast<int>(ceil_div(steps, ceil_div(steps, most)));
  const int count = static_cast<int>(streams);
  const Geometry down{row_tiles * token_tiles, count, waves * arch.wave, waves * int{sizeof(DownLds)}};
  const int rank_steps = static_cast<int>(up_steps(p));
  const Geometry up{(width / kTileRows + p.has_inject) * token_tiles, 1, count * rank_steps * arch.wave,
                    up_lds_bytes(count, rank_steps)};
  return {{down, product_name("down", p.down.op().format, dtype, hyper_span_of(p.down))},
          {up, product_name("up", p.up.op().format, dtype, hyper_span_of(p.up))},
          token_tiles,
          row_tiles};
}

std::vector<KernelDemand> hyper_demands(const Arch& arch) {
  std::vector<KernelDemand> demands;
  std::vector<WeightFormat> formats(std::begin(Formats::kTraits), std::end(Formats::kTraits));
  formats.push_back(kTwoLevel);
  const int down_lds_bytes = kMaxDownThreads / arch.wave * sizeof(DownLds);
  for (const DType dtype : {DType::kF16, DType::kBf16}) {
    const StreamsProblem widest{dtype, 1, 1, kMaxStreamWidth};
    for (const PlannedLaunch& launch :
         {plan_stream_norm(arch, widest), plan_ngram_gate(arch, widest), plan_stream_silu(widest),
          plan_mix_streams(arch, widest), plan_dilated_conv({dtype, 1, 1, 1, 0, true})}) {
      demands.push_back(launch.demand());
    }
    for (const WeightFormat& format : formats) {
      for (const int span : kHyperSpans) {
        if (has_hyper_kernels(format, span)) {
          demands.push_back({product_name("down", format, dtype, span), kMaxDownThreads, down_lds_bytes});
          demands.push_back(
              {product_name("up", format, dtype, span), kMaxUpWaves * arch.wave, up_lds_bytes(1, kMaxUpWaves)});
        }
      }
    }
  }
  return demands;
}

}  // namespace vllm_rocm
