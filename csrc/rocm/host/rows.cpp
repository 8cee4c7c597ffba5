#include "host/rows.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <thread>

#include "gemm/two_level/types.h"
#include "sim/half.h"

namespace vllm_rocm {
namespace {

// Loops of a fixed length over local arrays are those that every compiler vectorises.
constexpr int kColumns = 32;
using Values = std::array<float, kColumns>;
using Codes = std::array<uint8_t, kColumns>;

constexpr int64_t kLineBytes = 64;
constexpr size_t kRowsAhead = 16;
constexpr size_t kRowsOfAProbe = 64;
constexpr size_t kRowsInFlight = 512;
constexpr size_t kRowsOfAThread = 2048;  // Fewer would take less time than starting it.

struct Row {
  const std::byte* codes;
  const std::byte* scales;
  const std::byte* zeros;
  int zero_shift;  // Eight rows share a word of zero points.
};

template <typename T>
T load(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

// A row's last columns may be fewer than the array's.
template <typename T>
std::array<T, kColumns> load_columns(const std::byte* row, int64_t column, int64_t width) {
  if (width - column >= kColumns) {
    return load<std::array<T, kColumns>>(row + column * sizeof(T));
  }
  std::array<T, kColumns> values = {};
  std::memcpy(values.data(), row + column * sizeof(T), (width - column) * sizeof(T));
  return values;
}

template <typename T, typename Function>
auto each(const std::array<T, kColumns>& values, Function function) {
  std::array<decltype(function(values[0])), kColumns> results;
  for (int i = 0; i < kColumns; ++i) {
    results[i] = function(values[i]);
  }
  return results;
}

int64_t size_of_float(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

float load_float(const std::byte* address, DType dtype) {
  if (dtype == DType::kF32) {
    return load<float>(address);
  }
  return dtype == DType::kF16 ? sim::widen_f16(load<uint16_t>(address)) : sim::widen_bf16(load<uint16_t>(address));
}

// Moved into fp16's fields, an e4m3fn's bits are 2^-8 of its value.
const auto kFp8Values = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 256; ++code) {
    const float value = 256 * sim::widen_f16((code & 0x80) << 8 | (code & 0x7f) << 7);
    values[code] = (code & 0x7f) == 0x7f ? std::numeric_limits<float>::quiet_NaN() : value;
  }
  return values;
}();

// A byte holds columns 2i and 2i + 1.
Codes adjacent_nibbles(const std::byte* address) {
  const auto bytes = load<std::array<uint8_t, kColumns / 2>>(address);
  Codes codes;
  for (int i = 0; i < kColumns / 2; ++i) {
    codes[2 * i] = bytes[i] & 15;
    codes[2 * i + 1] = bytes[i] >> 4;
  }
  return codes;
}

// A byte holds columns i and i + 16, as in GGUF.
Codes distant_nibbles(const std::byte* address) {
  const auto bytes = load<std::array<uint8_t, kColumns / 2>>(address);
  Codes codes;
  for (int i = 0; i < kColumns / 2; ++i) {
    codes[i] = bytes[i] & 15;
    codes[i + kColumns / 2] = bytes[i] >> 4;
  }
  return codes;
}

// A word of the fifth bits comes before the nibbles.
Codes five_bits(const std::byte* address) {
  static constexpr auto kMasks = [] {
    std::array<uint32_t, kColumns> masks = {};
    for (int i = 0; i < kColumns; ++i) {
      masks[i] = 1u << i;
    }
    return masks;
  }();
  const auto fifth = load<uint32_t>(address);
  Codes codes = distant_nibbles(address + 4);
  for (int i = 0; i < kColumns; ++i) {
    codes[i] |= fifth & kMasks[i] ? 16 : 0;
  }
  return codes;
}

Values less_zero(const Codes& codes, int zero, float scale) {
  return each(codes, [=](uint8_t code) { return static_cast<float>(code - zero) * scale; });
}

Values plus_offset(const Codes& codes, float scale, float offset) {
  return each(codes, [=](uint8_t code) { return static_cast<float>(code) * scale + offset; });
}

Values floats(const HostRows& table, const Row& row, int64_t column) {
  if (table.dtype == DType::kF32) {
    return load_columns<float>(row.codes, column, table.width);
  }
  const auto halves = load_columns<uint16_t>(row.codes, column, table.width);
  if (table.dtype == DType::kF16) {
    return each(halves, [](uint16_t bits) { return sim::widen_f16(bits); });
  }
  return each(halves, [](uint16_t bits) { return sim::widen_bf16(bits); });
}

Values int4(const HostRows& table, const Row& row, int64_t column) {
  const uint32_t group = static_cast<uint32_t>(column) / static_cast<uint32_t>(table.width / table.groups);
  const int zero = row.zeros ? load<uint32_t>(row.zeros + 4 * group) >> row.zero_shift & 15 : 8;
  const float scale = load_float(row.scales + group * size_of_float(table.dtype), table.dtype);
  return less_zero(adjacent_nibbles(row.codes + column / 2), zero, scale);
}

Values nvfp4(const HostRows& table, const Row& row, int64_t column) {
  constexpr int kGroup = 16;
  const Codes codes = adjacent_nibbles(row.codes + column / 2);
  Values values;
  for (int i = 0; i < kColumns; ++i) {
    const float scale = kFp8Values[load<uint8_t>(row.scales + (column + i) / kGroup)];
    values[i] = 0.5f * kE2m1Book.values[codes[i]] * scale * table.factor;  // The book has twice e2m1's values.
  }
  return values;
}

// Each of these types has blocks of 32 columns, which start with an fp16 scale.
Values gguf_block(HostFormat format, const std::byte* block) {
  const float scale = load_float(block, DType::kF16);
  switch (format) {
    case HostFormat::kQ4_0:
      return less_zero(distant_nibbles(block + 2), 8, scale);
    case HostFormat::kQ4_1:
      return plus_offset(distant_nibbles(block + 4), scale, load_float(block + 2, DType::kF16));
    case HostFormat::kQ5_0:
      return less_zero(five_bits(block + 2), 16, scale);
    case HostFormat::kQ5_1:
      return plus_offset(five_bits(block + 4), scale, load_float(block + 2, DType::kF16));
    case HostFormat::kIq4Nl:
      return each(distant_nibbles(block + 2), [=](uint8_t code) { return kIq4Book.values[code] * scale; });
    default:
      return each(load<std::array<int8_t, kColumns>>(block + 2), [=](int8_t code) { return code * scale; });
  }
}

void store(const Values& values, int64_t count, std::byte* out, DType dtype) {
  const auto copy = [=](const auto& results) {
    if (count >= kColumns) {
      std::memcpy(out, results.data(), sizeof(results));
    } else {
      std::memcpy(out, results.data(), count * sizeof(results[0]));
    }
  };
  if (dtype == DType::kF32) {
    copy(values);
  } else if (dtype == DType::kF16) {
    copy(each(values, [](float value) { return sim::narrow_f16(value); }));
  } else {
    copy(each(values, [](float value) { return sim::narrow_bf16(value); }));
  }
}

void decode(const HostRows& table, const Row& row, std::byte* out, DType dtype) {
  const auto store_each = [&](auto values_at) {
    for (int64_t column = 0; column < table.width; column += kColumns) {
      store(values_at(column), table.width - column, out + column * size_of_float(dtype), dtype);
    }
  };
  switch (table.format) {
    case HostFormat::kFloats:
      return store_each([&](int64_t column) { return floats(table, row, column); });
    case HostFormat::kFp8:
      return store_each([&, factor = table.factor](int64_t column) {
        const Codes codes = load_columns<uint8_t>(row.codes, column, table.width);
        return each(codes, [=](uint8_t code) { return kFp8Values[code] * factor; });
      });
    case HostFormat::kInt4:
      return store_each([&](int64_t column) { return int4(table, row, column); });
    case HostFormat::kNvfp4:
      return store_each([&](int64_t column) { return nvfp4(table, row, column); });
    default:
      return store_each([&, block_bytes = table.row_bytes / (table.width / kColumns)](int64_t column) {
        return gguf_block(table.format, row.codes + column / kColumns * block_bytes);
      });
  }
}

int64_t bytes_of_scales(const HostRows& table) {
  return table.groups * (table.format == HostFormat::kInt4 ? size_of_float(table.dtype) : 1);
}

Row find(const HostRows& table, int64_t id) {
  const HostShard& shard = *std::prev(std::ranges::upper_bound(table.shards, id, {}, &HostShard::first_row));
  const int64_t index = id - shard.first_row;
  return {
      .codes = shard.codes + index * table.row_bytes,
      .scales = shard.scales ? shard.scales + index * bytes_of_scales(table) : nullptr,
      .zeros = shard.zeros ? shard.zeros + index / 8 * table.groups * 4 : nullptr,
      .zero_shift = static_cast<int>(index % 8 * 4),
  };
}

void* page_of(const std::byte* address) {
  static const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) & ~(page_bytes - 1));
}

bool is_in_memory(const std::byte* address) {
  unsigned char flags = 0;
  return mincore(page_of(address), 1, &flags) != 0 || flags & 1;
}

void start_reading(const std::byte* address, int64_t bytes) {
  if (address) {
    void* const page = page_of(address);
    madvise(page, address + bytes - static_cast<const std::byte*>(page), MADV_WILLNEED);
  }
}

// Page faults would wait for the disk one after the other. Asking for every row would double the time of those that
// are in memory, so the last of each few stands for them.
void read_from_disk(const HostRows& table, std::span<const int64_t> ids) {
  for (size_t first = 0; first < ids.size(); first += kRowsOfAProbe) {
    const auto few = ids.subspan(first, std::min(kRowsOfAProbe, ids.size() - first));
    if (is_in_memory(find(table, few.back()).codes)) {
      continue;
    }
    for (const int64_t id : few) {
      const Row row = find(table, id);
      start_reading(row.codes, table.row_bytes);
      start_reading(row.scales, bytes_of_scales(table));
      start_reading(row.zeros, 4 * table.groups);
    }
  }
}

// A row is seldom in any of the CPU's caches.
Row prefetched(const HostRows& table, int64_t id) {
  const Row row = find(table, id);
  for (int64_t byte = 0; byte < table.row_bytes + kLineBytes - 1; byte += kLineBytes) {
    __builtin_prefetch(row.codes + std::min(byte, table.row_bytes - 1));
  }
  __builtin_prefetch(row.scales);
  __builtin_prefetch(row.zeros);
  return row;
}

void gather(const HostRows& table, std::span<const int64_t> ids, std::byte* out, int64_t out_bytes, DType dtype) {
  const bool copies =
      table.format == HostFormat::kBytes || (table.format == HostFormat::kFloats && table.dtype == dtype);
  std::array<Row, kRowsAhead> rows;
  for (size_t i = 0; i < std::min(ids.size(), kRowsAhead); ++i) {
    rows[i] = prefetched(table, ids[i]);
  }
  for (size_t i = 0; i < ids.size(); ++i, out += out_bytes) {
    if (i % kRowsInFlight == 0) {
      read_from_disk(table, ids.subspan(i, std::min(kRowsInFlight, ids.size() - i)));
    }
    Row& row = rows[i % kRowsAhead];
    if (copies) {
      std::memcpy(out, row.codes, out_bytes);
    } else {
      decode(table, row, out, dtype);
    }
    if (i + kRowsAhead < ids.size()) {
      row = prefetched(table, ids[i + kRowsAhead]);
    }
  }
}

}  // namespace

void gather_host_rows(const HostRows& table, std::span<const int64_t> ids, std::byte* out, DType dtype, int threads) {
  const int64_t out_bytes = table.format == HostFormat::kBytes ? table.row_bytes : table.width * size_of_float(dtype);
  const size_t share = std::max(kRowsOfAThread, ids.size() / std::max(threads, 1) + 1);
  std::vector<std::jthread> others;
  for (; ids.size() > share; ids = ids.subspan(share), out += share * out_bytes) {
    others.emplace_back(gather, std::cref(table), ids.first(share), out, out_bytes, dtype);
  }
  gather(table, ids, out, out_bytes, dtype);
}

}  // namespace vllm_rocm
