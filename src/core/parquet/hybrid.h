// Parquet's hybrid of run-length encoding and bit packing: levels, dictionary indices and bools.
#pragma once

#include "base/cursor.h"

namespace rowfeed {

// Values that are packed into `bits` bits each, in groups of eight, and a place among them.
struct PackedBits {
  Cursor cursor;  // at the start of a group
  size_t bits = 0;
  size_t in_group = 0;

  // Returns the bytes of the next `count` values. The first starts at bit `first_bit()` of them.
  const Byte* peek(size_t count) { return cursor.peek(((in_group + count) * bits + 7) / 8); }
  size_t first_bit() const { return in_group * bits; }

  void advance(size_t count) {
    cursor.skip((in_group + count) / 8 * bits);
    in_group = (in_group + count) % 8;
  }
};

class HybridReader {
 public:
  HybridReader() = default;
  HybridReader(const Cursor& cursor, size_t bits) : packed_{cursor, bits} {}

  Cursor& cursor() { return packed_.cursor; }

  // Both may write kSlack bytes too many. Bytes need values of at most 7 bits.
  void read(uint32_t* target, size_t count);
  void read(Byte* target, size_t count);
  void skip(size_t count);
  // Passes over runs of `value`, but over no more than `most` values, and returns how many there were.
  size_t skip_runs_of(uint32_t value, size_t most);

  struct Passed {
    size_t values = 0, zeros = 0;
  };
  // Passes over up to `most` values, and stops before the zero that would be one too many. Unless `places` is null, it
  // gets the number of each zero among the values. Values may have at most 7 bits.
  Passed find_zeros(Passed most, uint32_t* places);

 private:
  template <class Value>
  friend struct HybridKernel;

  // Returns how many values of the current run may be taken, which is at least one.
  size_t available(size_t most) {
    while (!left_) next_run();
    return std::min(left_, most);
  }

  void next_run() {
    const uint64_t header = packed_.cursor.varint();
    if (header >> 33) throw Damaged("a run of values is too long");
    is_packed_ = header & 1;
    left_ = is_packed_ ? (header >> 1) * 8 : header >> 1;
    if (is_packed_) return;
    const size_t size = (packed_.bits + 7) / 8;
    repeated_ = static_cast<uint32_t>(load<uint32_t>(packed_.cursor.take(size)) & ((uint64_t{1} << 8 * size) - 1));
  }

  void advance(size_t count) {
    if (is_packed_) packed_.advance(count);
    left_ -= count;
  }

  PackedBits packed_;
  size_t left_ = 0;  // in the current run
  bool is_packed_ = false;
  uint32_t repeated_ = 0;
};

}  // namespace rowfeed
