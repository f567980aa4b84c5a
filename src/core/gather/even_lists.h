// Remembers where a window's lists are evenly spaced, so that a gather need not fetch their spans.
//
// That pays where each row is gathered many times, as a neighbour of others. The spans of short vectors are then a
// third of all that comes from memory, and the values cannot be asked for until they have come.
#pragma once

#include <atomic>
#include <memory>

#include "parquet/leaf.h"

namespace rowfeed {

// For one list field. Any thread may use it.
class EvenLists {
 public:
  static constexpr int64_t kUneven = -1;

  explicit EvenLists(size_t rows) : rows_(rows), stretches_(new std::atomic<uint64_t>[rows / kSlots + 1]()) {}

  // Returns the offset of a slot's values, if all lists near it have `length` values of `size` bytes in all, no marks,
  // and lie back to back.
  int64_t find(const Span* spans, size_t slot, size_t length, size_t size) const {
    std::atomic<uint64_t>& known = stretches_[slot / kSlots];
    uint64_t stretch = known.load(std::memory_order_relaxed);
    if (!stretch) known.store(stretch = look_at(spans, slot / kSlots * kSlots, size), std::memory_order_relaxed);
    if (stretch >> kOffsetBits != length) return kUneven;
    return static_cast<int64_t>(stretch % (uint64_t{1} << kOffsetBits) + slot % kSlots * size);
  }

 private:
  static constexpr size_t kSlots = 64;
  static constexpr int kOffsetBits = 43;
  static constexpr int64_t kLongest = 1 << 20;

  // Returns the first list's offset, with the lists' length above it. That length is 0 if they are uneven.
  [[gnu::noinline]] uint64_t look_at(const Span* spans, size_t first, size_t size) const {
    const Span& model = spans[first];
    const auto start = static_cast<uint64_t>(model.values);
    bool is_even = model.length > 0 && model.length <= kLongest && !(start >> kOffsetBits);
    for (size_t at = 0; at < std::min(kSlots, rows_ - first); ++at) {
      const Span& span = spans[first + at];
      is_even &=
          span.length == model.length && span.marks < 0 && static_cast<uint64_t>(span.values) == start + at * size;
    }
    return is_even ? static_cast<uint64_t>(model.length) << kOffsetBits | start : 1;
  }

  size_t rows_;
  std::shared_ptr<std::atomic<uint64_t>[]> stretches_;  // 0 until one is looked at
};

}  // namespace rowfeed
