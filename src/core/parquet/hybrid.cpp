#include "parquet/hybrid.h"

#include <array>

#include "base/simd.h"

namespace rowfeed {
namespace {

using Words = uint64_t __attribute__((vector_size(32)));

ROWFEED_KERNEL uint64_t low_bits(size_t count) { return (uint64_t{1} << count) - 1; }

// Returns at least 57 bits.
ROWFEED_KERNEL uint64_t bits_at(const Byte* data, size_t bit) { return load<uint64_t>(data + bit / 8) >> bit % 8; }

ROWFEED_KERNEL void unpack(const Byte* data, size_t bit, size_t bits, uint32_t* target, size_t count) {
  const uint64_t mask = low_bits(bits);
  if (2 * bits > 57) {
    for (size_t at = 0; at < count; ++at) target[at] = static_cast<uint32_t>(bits_at(data, bit + at * bits) & mask);
    return;
  }
  // One load holds a pair of values, and eight values take whole bytes, so the shifts are the same for each group.
  const Words pairs = Words{0, 2, 4, 6} * bits + bit, shifts = pairs % 8;
  const size_t a = pairs[0] / 8, b = pairs[1] / 8, c = pairs[2] / 8, d = pairs[3] / 8;
  for (size_t at = 0; at < count; at += 8, data += bits) {
    const Words words =
        Words{load<uint64_t>(data + a), load<uint64_t>(data + b), load<uint64_t>(data + c), load<uint64_t>(data + d)} >>
        shifts;
    store(reinterpret_cast<Byte*>(target + at), (words & mask) | (words << (32 - bits) & mask << 32));
  }
}

// The levels of a flat column with nulls have one bit, and for those a table is quickest.
constexpr std::array<uint64_t, 256> kBytesOfBits = [] {
  std::array<uint64_t, 256> words{};
  for (uint64_t byte = 0; byte < words.size(); ++byte) {
    for (int bit = 0; bit < 8; ++bit) words[byte] |= (byte >> bit & 1) << 8 * bit;
  }
  return words;
}();

// Spreads eight values over the bytes of a word: first its halves, then its quarters, and then its bytes.
ROWFEED_KERNEL void unpack(const Byte* data, size_t bit, size_t bits, Byte* target, size_t count) {
  if (bits == 1) {
    for (size_t at = 0; at < count; at += 8) store(target + at, kBytesOfBits[bits_at(data++, bit) & 0xFF]);
    return;
  }
  const uint64_t fours = low_bits(4 * bits), twos = low_bits(2 * bits) * 0x100000001;
  const uint64_t ones = low_bits(bits) * 0x1000100010001;
  for (size_t at = 0; at < count; at += 8, data += bits) {
    uint64_t word = bits_at(data, bit);
    word = (word & fours) | (word >> 4 * bits & fours) << 32;
    word = (word & twos) | (word >> 2 * bits & twos) << 16;
    store(target + at, (word & ones) | (word >> bits & ones) << 8);
  }
}

}  // namespace

template <class Value>
struct HybridKernel {
  ROWFEED_KERNEL static void read(HybridReader* reader, Value* target, size_t count) {
    // A copy stays in registers, which the reader cannot while bytes are written.
    HybridReader own = *reader;
    while (count) {
      const size_t taken = own.available(count);
      if (own.is_packed_) {
        unpack(own.packed_.peek(taken), own.packed_.first_bit(), own.packed_.bits, target, taken);
      } else {
        constexpr size_t kLanes = sizeof(Words) / sizeof(Value);
        constexpr uint64_t kOneInEachLane = UINT64_MAX / static_cast<Value>(-1);
        const Words repeated = Words{} + own.repeated_ * kOneInEachLane;
        for (size_t at = 0; at < taken; at += kLanes) store(reinterpret_cast<Byte*>(target + at), repeated);
      }
      own.advance(taken);
      target += taken;
      count -= taken;
    }
    *reader = own;
  }
};

void HybridReader::read(uint32_t* target, size_t count) {
  vectorized<HybridKernel<uint32_t>::read>(this, target, count);
}

void HybridReader::read(Byte* target, size_t count) { vectorized<HybridKernel<Byte>::read>(this, target, count); }

void HybridReader::skip(size_t count) {
  while (count) {
    const size_t taken = available(count);
    advance(taken);
    count -= taken;
  }
}

size_t HybridReader::skip_runs_of(uint32_t value, size_t most) {
  size_t passed = 0;
  while (passed < most) {
    const size_t taken = available(most - passed);
    if (is_packed_ || repeated_ != value) break;
    advance(taken);
    passed += taken;
  }
  return passed;
}

HybridReader::Passed HybridReader::find_zeros(Passed most, uint32_t* places) {
  const size_t bits = packed_.bits, in_word = 56 / bits;
  const uint64_t lowest_of_each = low_bits(in_word * bits) / low_bits(bits);
  Passed passed;
  bool is_at_zero = false;
  const auto pass_zero = [&](size_t place) {
    is_at_zero = passed.zeros == most.zeros;
    if (is_at_zero) return false;
    if (places) places[passed.zeros] = static_cast<uint32_t>(passed.values + place);
    ++passed.zeros;
    return true;
  };
  while (passed.values < most.values && !is_at_zero) {
    size_t taken = available(most.values - passed.values);
    if (is_packed_) {
      taken = std::min(taken, in_word);
      const uint64_t word = bits_at(packed_.peek(taken), packed_.first_bit());
      uint64_t any = word;
      for (size_t bit = 1; bit < bits; ++bit) any |= word >> bit;
      for (uint64_t zeros = ~any & lowest_of_each & low_bits(taken * bits); zeros && !is_at_zero; zeros &= zeros - 1) {
        const size_t place = static_cast<unsigned>(std::countr_zero(zeros)) / static_cast<unsigned>(bits);
        if (!pass_zero(place)) taken = place;
      }
    } else if (repeated_ == 0) {
      size_t place = 0;
      while (place < taken && pass_zero(place)) ++place;
      taken = place;
    }
    advance(taken);
    passed.values += taken;
  }
  return passed;
}

}  // namespace rowfeed
