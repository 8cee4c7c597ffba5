#include "hyper/op.h"

#include "deltanet/op_arguments.h"
#include "gemm/op_arguments.h"
#include "hyper/launch.h"
#include "torch/queue.h"

namespace vllm_rocm::ops {
namespace {

Tensor new_rows(const Argument& like, int64_t rows, int64_t columns) {
  const int64_t sizes[] = {rows, columns};
  return like.new_empty(sizes, 2, like.dtype());
}

char* data_of(const Tensor& result) { return result.numel() ? static_cast<char*>(result.mutable_data_ptr()) : nullptr; }

float inverse(int64_t count) { return static_cast<float>(1.0 / static_cast<double>(count)); }

MatrixView checked_rows(const Argument& rows, const Argument& like, int64_t count, int64_t columns,
                        int alignment = 16) {
  require_like(rows, like, {count, columns});
  rows.require_row_alignment(alignment);
  return {rows.data(), rows.stride_bytes(0)};
}

void require_streams(std::string_view op, int64_t streams) {
  if (streams < 1) {
    refuse(op, "streams is ", streams, "; expected at least 1");
  }
}

// The columns of `rows` are those of `held` streams.
StreamsProblem checked_problem(const Argument& rows, int64_t held, int64_t streams) {
  require_streams(rows.op(), streams);
  rows.require_rank(2, 2);
  if (rows.size(1) % held) {
    rows.reject("has shape ", rows.shape(), "; expected its columns to be those of ", held, " streams");
  }
  const StreamsProblem problem{rows.dtype(), rows.size(0), streams, rows.size(1) / held};
  refuse_if(rows.op(), streams_unsupported(problem));
  return problem;
}

Argument first_of(std::string_view op, const OptionalTensor& x, const OptionalTensor& branch) {
  if (!x && !branch) {
    refuse(op, "got neither x nor a branch; expected at least one");
  }
  return x ? Argument(op, "x", *x) : Argument(op, "branch", *branch);
}

struct CheckedStreams {
  Argument like;
  Queue queue;
  StreamsProblem problem;
  StreamSource source{};

  CheckedStreams(std::string_view op, const OptionalTensor& x, const OptionalTensor& branch,
                 const OptionalTensor& logits, int64_t streams)
      : like(first_of(op, x, branch)),
        queue(queue_for(like)),
        problem(checked_problem(like, x ? streams : 1, streams)) {
    source.x = checked_rows(like, like, like.size(0), like.size(1));
    source.stream_bytes = x ? static_cast<uint32_t>(2 * problem.width) : 0;
    source.inverse_streams = inverse(streams);
    if (x && branch) {
      source.branch = checked_rows(Argument(op, "branch", *branch), like, problem.tokens, problem.width);
    }
    source.logits = source.x;
    source.has_logits = logits.has_value();
    if (logits) {
      if (!x || !branch) {
        refuse(op, "got logits without x or without a branch; expected both");
      }
      source.logits = checked_rows(Argument(op, "logits", *logits), like, problem.tokens, streams, 2);
    }
  }
};

StreamNormWeight checked_stream_norm(const Argument& weight, const Argument& like, const StreamsProblem& p,
                                     double epsilon, double offset) {
  weight.require_rank(1, 1);
  const bool is_shared = weight.size(0) == p.width;
  require_like(weight, like, {is_shared ? p.width : p.streams * p.width});
  weight.require_row_alignment(16);
  require_epsilon(weight.op(), epsilon);
  return {weight.data(), is_shared ? 0 : static_cast<uint32_t>(2 * p.width), static_cast<float>(offset),
          static_cast<float>(epsilon), inverse(p.width)};
}

// A weight's checks need only the shape, the dtype and the device of its X, which `x` stands for.
CheckedGemm checked_product(const Argument& x, int64_t packing, const Argument& w, int64_t rows) {
  if (packing) {
    return checked_quantized(GemmKind::kFused, x, {packing, w, rows});
  }
  w.require_shape({rows, x.size(1)});
  return checked_dense(kFusedDense, x, w);
}

HyperWeight weight_of(const CheckedGemm& gemm) {
  return {gemm.args.w, static_cast<uint32_t>(gemm.problem.m), static_cast<uint32_t>(gemm.problem.k / kVectorColumns),
          gemm.args.type, gemm.args.groups};
}

// The arguments that both ops of the convolution have.
struct ConvTensors {
  Argument inputs, state, starts, slots;

  ConvTensors(std::string_view op, const Tensor& inputs, const Tensor& state, const Tensor& starts, const Tensor& slots)
      : inputs(op, "inputs", inputs),
        state(op, "state", state),
        starts(op, "cu_seqlens", starts),
        slots(op, "slots", slots) {}

  MatrixView rows_like_inputs(const Argument& rows) const {
    return checked_rows(rows, inputs, inputs.size(0), inputs.size(1), 2);
  }

  DilatedConvProblem problem(bool has_result) const {
    return {inputs.dtype(), inputs.size(0), slots.size(0), inputs.size(1), state.size(2), has_result};
  }

  DilatedConvArgs checked_args(bool has_result) const {
    inputs.require_rank(2, 2);
    state.require_rank(3, 3);
    require_like(state, inputs, {state.size(0), inputs.size(1), state.size(2)});
    DilatedConvArgs args{};
    args.sequences = checked_sequences(starts, slots, inputs, state);
    refuse_if(inputs.op(), dilated_conv_unsupported(problem(has_result)));
    state.require_writable({inputs, starts, slots});
    args.channel_blocks = Divisor::of(ceil_div(inputs.size(1), kDilatedConvThreads));
    args.channels = static_cast<uint32_t>(inputs.size(1));
    args.history = static_cast<int>(state.size(2));
    args.inputs = rows_like_inputs(inputs);
    args.state = strided(state, state.mutable_data());
    return args;
  }
};

}  // namespace

std::tuple<Tensor, Tensor> stream_norm(const OptionalTensor& x, const OptionalTensor& branch,
                                       const OptionalTensor& logits, const OptionalTensor& weight, int64_t streams,
                                       double epsilon, double offset) {
  constexpr std::string_view kOp = "stream_norm";
  const auto [like, queue, p, source] = CheckedStreams(kOp, x, branch, logits, streams);
  StreamNormArgs args{};
  if (weight) {
    args.norm = checked_stream_norm(Argument(kOp, "weight", *weight), like, p, epsilon, offset);
  }
  Tensor injected = new_rows(like, p.tokens, branch ? streams * p.width : 0);
  Tensor normed = new_rows(like, p.tokens, weight ? streams * p.width : 0);
  if (p.tokens) {
    const PlannedLaunch plan = plan_stream_norm(queue.arch, p);
    args.source = source;
    args.streams = Divisor::of(streams);
    args.vectors = static_cast<uint32_t>(p.width / 8);
    args.waves = plan.threads / queue.arch.wave;
    args.injected = data_of(injected);
    args.normed = data_of(normed);
    launch_stream_norm(plan, p.dtype, args, queue);
  }
  return {injected, normed};
}

Tensor stream_silu(const Tensor& x_tensor, int64_t streams) {
  const Argument x("stream_silu", "x", x_tensor);
  const Queue queue = queue_for(x);
  const StreamsProblem p = checked_problem(x, 1, streams);
  const MatrixView sums = checked_rows(x, x, p.tokens, p.width);
  Tensor out = new_rows(x, p.tokens, p.width);
  if (p.tokens) {
    const SiluArgs args{sums, Divisor::of(p.width / 8), static_cast<uint32_t>(p.tokens), inverse(streams),
                        data_of(out)};
    launch_stream_silu(plan_stream_silu(p), p.dtype, args, queue);
  }
  return out;
}

std::tuple<Tensor, Tensor> mix_streams(const Tensor& normed_tensor, const Tensor& gates, const OptionalTensor& inject,
                                       int64_t streams) {
  constexpr std::string_view kOp = "mix_streams";
  const Argument normed(kOp, "normed", normed_tensor);
  const Queue queue = queue_for(normed);
  const StreamsProblem p = checked_problem(normed, streams, streams);
  MixArgs args{};
  args.normed = checked_rows(normed, normed, p.tokens, normed.size(1));
  args.gates = checked_rows(Argument(kOp, "gates", gates), normed, p.tokens, normed.size(1));
  if (inject) {
    args.inject = checked_rows(Argument(kOp, "inject", *inject), normed, streams, normed.size(1));
  }
  refuse_if(kOp, mix_unsupported(p, inject.has_value()));

  Tensor mixed = new_rows(normed, p.tokens, p.width);
  Tensor logits = new_rows(normed, p.tokens, inject ? streams : 0);
  if (p.tokens) {
    const PlannedLaunch plan = plan_mix_streams(queue.arch, p);
    args.streams = static_cast<uint32_t>(streams);
    args.vectors = static_cast<uint32_t>(p.width / 8);
    args.waves = plan.threads / queue.arch.wave;
    args.inverse_streams = inverse(streams);
    args.mixed = data_of(mixed);
    args.logits = data_of(logits);
    launch_mix_streams(plan, p.dtype, args, queue);
  }
  return {mixed, logits};
}

std::tuple<Tensor, Tensor, Tensor> hyper_connection(const OptionalTensor& x, const OptionalTensor& branch,
                                                    const OptionalTensor& logits, const Tensor& norm_weight,
                                                    int64_t streams, double epsilon, double offset,
                                                    int64_t down_packing, const Tensor& down_tensor, int64_t down_rows,
                                                    const OptionalTensor& inject, int64_t up_packing,
                                                    const Tensor& up_tensor, int64_t up_rows) {
  constexpr std::string_view kOp = "hyper_connection";
  const auto [like, queue, p, source] = CheckedStreams(kOp, x, branch, logits, streams);
  const StreamNormWeight norm =
      checked_stream_norm(Argument(kOp, "norm_weight", norm_weight), like, p, epsilon, offset);
  const int64_t columns = streams * p.width;
  if (down_rows < 1 || up_rows != columns) {
    refuse(kOp, "down has ", down_rows, " rows and up ", up_rows, "; expected at least one, and ", columns);
  }
  const MatrixView inject_rows =
      inject ? checked_rows(Argument(kOp, "inject", *inject), like, streams, columns) : MatrixView{};
  const Tensor no_streams = new_rows(like, 0, columns);
  const Tensor no_activations = new_rows(like, 0, down_rows);
  const CheckedGemm down =
      checked_product(Argument(kOp, "x", no_streams), down_packing, Argument(kOp, "down", down_tensor), down_rows);
  const CheckedGemm up =
      checked_product(Argument(kOp, "x", no_activations), up_packing, Argument(kOp, "up", up_tensor), up_rows);
  const ConnectionProblem problem{p, down.problem, up.problem, inject.has_value()};
  refuse_if(kOp, connection_unsupported(queue.arch, problem));

  Tensor injected = new_rows(like, p.tokens, columns);
  Tensor mixed = new_rows(like, p.tokens, p.width);
  Tensor new_logits = new_rows(like, p.tokens, inject ? streams : 0);
  if (p.tokens == 0) {
    return {injected, mixed, new_logits};
  }
  const ConnectionPlan plan = plan_connection(queue.arch, problem);
  const uint32_t share_columns = plan.row_tiles * kTileRows;
  const Tensor floats = like.new_floats(p.tokens * streams * (share_columns + 1));
  float* const sums = static_cast<float*>(floats.mutable_data_ptr());
  const StreamShares shares{.sums = sums,
                            .rstds = sums + p.tokens * streams * share_columns,
                            .columns = share_columns,
                            .streams = static_cast<uint32_t>(streams),
                            .tokens = static_cast<uint32_t>(p.tokens),
                            .token_tiles = Divisor::of(plan.token_tiles)};
  const DownArgs down_args{.source = source,
                           .norm = norm,
                           .vectors = static_cast<uint32_t>(p.width / 8),
                           .waves = static_cast<uint32_t>(plan.down.threads / queue.arch.wave),
                           .shares = shares,
                           .injected = data_of(injected),
                           .down = weight_of(down),
                           .inject = inject_rows};
  const UpArgs up_args{.shares = shares,
                       .steps = Divisor::of(ceil_div(down_rows, kStepColumns)),
                       .threads = static_cast<uint32_t>(plan.up.threads),
                       .width = static_cast<uint32_t>(p.width),
                       .inverse_streams = source.inverse_streams,
                       .up = weight_of(up),
                       .norm = norm,
                       .injected = data_of(injected),
                       .mixed = data_of(mixed),
                       .logits = data_of(new_logits)};
  launch_hyper_down(plan.down, down.problem, down_args, queue);
  launch_hyper_up(plan.up, up.problem, up_args, queue);
  return {injected, mixed, new_logits};
}

std::tuple<Tensor, Tensor> ngram_gate(const Tensor& key, const Tensor& value_tensor, const Tensor& x_tensor,
                                      const Tensor& key_weight, const Tensor& query_weight, const Tensor& conv_weight,
                                      double epsilon, double offset) {
  constexpr std::string_view kOp = "ngram_gate";
  const Argument value(kOp, "value", value_tensor);
  const Argument x(kOp, "x", x_tensor);
  const Queue queue = queue_for(x);
  x.require_rank(2, 2);
  value.require_rank(2, 2);
  if (value.size(1) < 1 || x.size(1) < 1 || x.size(1) % value.size(1)) {
    x.reject("has shape ", x.shape(), "; expected a positive multiple of the value's ", value.size(1), " columns");
  }
  const int64_t streams = x.size(1) / value.size(1);
  const StreamsProblem p = checked_problem(x, streams, streams);
  NgramGateArgs args{};
  args.key = checked_rows(Argument(kOp, "key", key), x, p.tokens, x.size(1));
  args.value = checked_rows(value, x, p.tokens, p.width);
  args.x = checked_rows(x, x, p.tokens, x.size(1));
  args.key_norm = checked_stream_norm(Argument(kOp, "key_weight", key_weight), x, p, epsilon, offset);
  args.query_norm = checked_stream_norm(Argument(kOp, "query_weight", query_weight), x, p, epsilon, offset);
  args.conv_norm = checked_stream_norm(Argument(kOp, "conv_weight", conv_weight), x, p, epsilon, offset);

  Tensor gated = new_rows(x, p.tokens, x.size(1));
  Tensor conv_inputs = new_rows(x, p.tokens, x.size(1));
  if (p.tokens) {
    const PlannedLaunch plan = plan_ngram_gate(queue.arch, p);
    args.streams = Divisor::of(streams);
    args.vectors = static_cast<uint32_t>(p.width / 8);
    args.waves = plan.threads / queue.arch.wave;
    args.score_scale = static_cast<float>(1.0 / std::sqrt(p.width));
    args.gated = data_of(gated);
    args.conv_inputs = data_of(conv_inputs);
    launch_ngram_gate(plan, p.dtype, args, queue);
  }
  return {gated, conv_inputs};
}

Tensor dilated_conv(const Tensor& inputs, const Tensor& gated_tensor, const OptionalTensor& x_tensor,
                    const Tensor& weight_tensor, int64_t dilation, const Tensor& state, const Tensor& starts,
                    const Tensor& slots, bool is_trial) {
  constexpr std::string_view kOp = "dilated_conv";
  const ConvTensors tensors(kOp, inputs, state, starts, slots);
  const Argument gated(kOp, "gated", gated_tensor);
  const OptionalArgument x = optional_argument(kOp, "x", x_tensor);
  const Argument weight(kOp, "weight", weight_tensor);
  const Queue queue = queue_for(tensors.inputs);

  DilatedConvArgs args = tensors.checked_args(true);
  weight.require_rank(2, 2);
  require_like(weight, tensors.inputs, {args.channels, weight.size(1)});
  const int64_t taps = weight.size(1);
  if (std::min(taps, dilation) < 1 || std::max(taps, dilation) > kMaxExtent || (taps - 1) * dilation != args.history) {
    tensors.state.reject("holds ", args.history, " inputs, for ", taps, " taps with a dilation of ", dilation,
                         "; expected (taps - 1) * dilation, with both positive");
  }
  args.gated = tensors.rows_like_inputs(gated);
  args.x = x ? tensors.rows_like_inputs(*x) : MatrixView{};
  tensors.state.require_writable({gated, x, weight});

  const DilatedConvProblem problem = tensors.problem(true);
  Tensor out = new_rows(tensors.inputs, problem.tokens, problem.channels);
  if (problem.tokens) {
    args.taps = static_cast<int>(taps);
    args.dilation = static_cast<int>(dilation);
    args.is_trial = is_trial;
    args.weight = strided(weight, weight.data());
    args.out = data_of(out);
    launch_dilated_conv(plan_dilated_conv(problem), problem.dtype, args, queue);
  }
  return out;
}

void advance_conv(const Tensor& inputs, const Tensor& state, const Tensor& starts, const Tensor& slots) {
  const ConvTensors tensors("advance_conv", inputs, state, starts, slots);
  const Queue queue = queue_for(tensors.inputs);
  const DilatedConvArgs args = tensors.checked_args(false);
  if (const DilatedConvProblem problem = tensors.problem(false); problem.tokens && problem.sequences) {
    launch_dilated_conv(plan_dilated_conv(problem), problem.dtype, args, queue);
  }
}

}  // namespace vllm_rocm::ops
