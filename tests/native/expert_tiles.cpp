// The tiled GEMM under a scheduler that gathers each expert's tokens. Prints how many elements of Y are wrong.
#include <cstdio>
#include <vector>

#include "gemm/formats/dense.h"
#include "gemm/tiled/kernel.h"

namespace vllm_rocm {

constexpr int kTokens = 50;
constexpr int kRows = 70;
constexpr int kDepth = 72;

// Its pairs of a token and a choice. Pair p reads token p / 2, and writes row p of Y.
using Expert = std::vector<int>;

struct ExpertScheduler {
  const GemmArgs& args;
  const Expert& pairs;
  uint32_t expert;

  int tokens() const { return static_cast<int>(pairs.size()); }
  int split() const { return 0; }
  uint32_t first_stage(int split, uint32_t stages) const { return split * stages; }
  uint32_t x_row(int t) const { return y_row(min_of(t, tokens() - 1)) / 2; }
  int y_row(int t) const { return pairs[t]; }
  int y_column(int r) const { return r; }

  template <class Format>
  typename Format::Row weight_row(int r) const {
    return {args.w, args.groups, expert * kRows + min_of(r, kRows - 1), false, false};
  }
};

template <class Config>
struct expert_gemm : Config {
  struct Args {
    GemmArgs gemm;
    const Expert* experts;
  };

  template <class G>
  static void run(const Args& args, Block block) {
    using Main = TiledLoop<G, f16, DenseFormat<f16>, Config>;
    const ExpertScheduler scheduler{args.gemm, args.experts[block.index], block.index};
    typename Main::Products products;
    Main(args.gemm, scheduler).run(scheduler, products);
    store_tile<f16, Main>(args.gemm.out, scheduler, products);
  }
};

std::vector<f16> small_integers(int count, int period) {
  std::vector<f16> values;
  for (int i = 0; i < count; ++i) {
    values.push_back(narrow<f16>(static_cast<float>(i % period % 5 - 2)));
  }
  return values;
}

template <class Config>
int wrong_elements(const Arch& arch) {
  constexpr int kExperts = 4;
  const auto expert_of = [](int pair) { return pair == 7 ? 3 : pair * 7 % 10 % 3; };
  std::vector<Expert> experts(kExperts);
  for (int pair = 0; pair < 2 * kTokens; ++pair) {
    Expert& expert = experts[expert_of(pair)];
    if (std::ssize(expert) < Config::kTile.tokens) {
      expert.push_back(pair);
    }
  }
  const auto x = small_integers(kTokens * kDepth, 101);
  const auto w = small_integers(kExperts * kRows * kDepth, 103);
  std::vector<uint16_t> y(2 * kTokens * kRows);
  GemmArgs args{};
  args.x = {reinterpret_cast<const char*>(x.data()), 2 * kDepth};
  args.w = {reinterpret_cast<const char*>(w.data()), 2 * kDepth};
  args.k = kDepth;
  args.out.y = y.data();
  args.out.y_stride = args.out.m = kRows;
  const TiledLayout layout = tiled_layout(Config::kTile, arch);
  const Geometry geometry{kExperts, 1, kTiledWaves * arch.wave, layout.buffers * Config::kTile.tokens * layout.pitch};
  launch<expert_gemm<Config>>(geometry, {args, experts.data()}, {0, arch, nullptr});

  int wrong = 0;
  for (int at = 0; at < std::ssize(y); ++at) {
    const int pair = at / kRows;
    const int row = expert_of(pair) * kRows + at % kRows;
    float expected = 0.0f;
    for (int k = 0; k < kDepth && contains(experts[expert_of(pair)], pair); ++k) {
      expected += widen(x[pair / 2 * kDepth + k]) * widen(w[row * kDepth + k]);
    }
    wrong += widen(f16{y[at]}) != expected;
  }
  return wrong;
}

}  // namespace vllm_rocm

int main(int, char** arguments) {
  using namespace vllm_rocm;
  const Arch& arch = *find_arch(arguments[1]);
  using OnMatrix = TiledKernel<f16, DenseFormat<f16>, MainLoop::kTiled, 64, 32>;
  using OnDot = TiledKernel<f16, DenseFormat<f16>, MainLoop::kDotTiled, 32, 128>;
  std::printf("%d", arch.has_matrix() ? wrong_elements<OnMatrix>(arch) : wrong_elements<OnDot>(arch));
}
