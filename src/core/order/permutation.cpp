#include "order/permutation.h"

#include <numeric>

#include "base/errors.h"
#include "base/hashes.h"
#include "base/simd.h"

namespace rowfeed {
namespace {

// Places that go through the rounds together, as vectors.
constexpr size_t kBlock = 256;

// Its high bits are the best. All arithmetic is in 32 bits, so that a vector instruction takes many places.
ROWFEED_KERNEL uint32_t hash(uint64_t key, uint32_t digit) {
  uint32_t word = (digit + static_cast<uint32_t>(key)) * 0x7FEB352D;
  word = (word ^ (word >> 15) ^ static_cast<uint32_t>(key >> 32)) * 0x846CA68B;
  return (word ^ (word >> 16)) * 0x9E3779B1;
}

// Permutes, in place, numbers below `highs << low_bits`.
ROWFEED_KERNEL void encipher(uint32_t* numbers, size_t count, uint64_t key, uint32_t low_bits, uint32_t highs) {
  const uint32_t mask = (1u << low_bits) - 1;
  // Short digits take more rounds to look random.
  const uint64_t double_rounds = low_bits < 4 ? 12 : low_bits < 8 ? 6 : 3;
  for (uint64_t round = 0; round < double_rounds; ++round) {
    const uint64_t high_key = mix(key + (2 * round + 1) * kGolden), low_key = mix(key + (2 * round + 2) * kGolden);
    for (size_t at = 0; at < count; ++at) {
      const uint32_t number = numbers[at];
      const uint32_t sum =
          (number >> low_bits) + static_cast<uint32_t>(uint64_t{hash(high_key, number & mask)} * highs >> 32);
      const uint32_t high = std::min(sum, sum - highs);
      numbers[at] = high << low_bits | ((number + (hash(low_key, high) >> 16)) & mask);
    }
  }
}

}  // namespace

size_t Permutation::size() const { return std::accumulate(counts.begin(), counts.end(), size_t{0}); }

std::vector<int32_t> Permutation::evaluate() const {
  require(0 < rows && rows <= size_t{1} << 31 && starts.size() == counts.size(), "That is no permutation.");
  uint32_t low_bits = 2;
  while (size_t{4} << 2 * low_bits <= rows) ++low_bits;
  const auto highs = static_cast<uint32_t>(std::max<size_t>(4, ((rows - 1) >> low_bits) + 1));

  std::vector<int32_t> order(size());
  auto* next = reinterpret_cast<uint32_t*>(order.data());
  for (size_t range = 0; range < starts.size(); ++range) {
    for (size_t place = starts[range], stop = place + counts[range]; place < stop;) {
      const size_t count = std::min({stop - place, kBlock, rows - place % rows});
      const uint64_t cycle_key = mix(key + place / rows * kGolden);
      std::iota(next, next + count, static_cast<uint32_t>(place % rows));
      vectorized<encipher>(next, count, cycle_key, low_bits, highs);
      for (uint32_t& row : std::span(next, count)) {
        while (row >= rows) encipher(&row, 1, cycle_key, low_bits, highs);
      }
      place += count;
      next += count;
    }
  }
  return order;
}

}  // namespace rowfeed
