// Shuffles a window's rows, by Fisher and Yates's shuffle, inside out, on SplitMix64.
//
// Saved states depend on every detail of it.
#pragma once

#include "base/bytes.h"
#include "base/pool.h"

namespace rowfeed {

// Fills `order` with a uniform permutation of the numbers from `first` on.
class Shuffle : public Work {
 public:
  Shuffle(Shared<int32_t> order, int32_t first, uint64_t key) : order_(std::move(order)), first_(first), key_(key) {}
  bool advance(size_t) override;

 private:
  Shared<int32_t> order_;
  int32_t first_;
  uint64_t key_;
};

// Finds the rows that a shuffle of `rows` rows puts at `order.size()` places from `start` on.
//
// `picks` gets those rows in ascending order, and `order` each place's number among them, plus `first`. The swaps are
// undone from the last to the first, so the memory needed does not grow with `rows`.
void shuffle_part(std::span<int32_t> order, int32_t first, uint64_t key, int32_t start, int32_t rows,
                  std::span<int64_t> picks);

}  // namespace rowfeed
