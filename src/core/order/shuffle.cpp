#include "order/shuffle.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/errors.h"
#include "base/hashes.h"
#include "base/memory.h"
#include "base/simd.h"

namespace rowfeed {
namespace {

constexpr int32_t kNone = -1;

// Returns the place, at or before `row`, that the row takes when it is added.
int32_t swapped_with(uint64_t key, size_t row) {
  const uint64_t draw = mix(key + (row + 1) * kGolden);
  return static_cast<int32_t>(static_cast<__uint128_t>(draw) * (row + 1) >> 64);
}

// A hash table from places to the entries that now stand there. Its chains run through the caller's array.
class Places {
 public:
  explicit Places(std::span<int32_t> links)
      : links_(links),
        places_(place_memory_.room<int32_t>(links.size()), links.size()),
        heads_(head_memory_.room<int32_t>(std::bit_ceil(links.size())), std::bit_ceil(links.size())) {
    std::ranges::fill(heads_, kNone);
  }

  void put(int32_t entry, int32_t place) {
    places_[static_cast<size_t>(entry)] = place;
    links_[static_cast<size_t>(entry)] = std::exchange(head(place), entry);
  }

  // Removes the entry at a place and returns it, or kNone.
  int32_t take(int32_t place) {
    int32_t* link = &head(place);
    while (*link != kNone && places_[static_cast<size_t>(*link)] != place) link = &links_[static_cast<size_t>(*link)];
    return *link == kNone ? kNone : std::exchange(*link, links_[static_cast<size_t>(*link)]);
  }

 private:
  int32_t& head(int32_t place) { return heads_[static_cast<size_t>(place) & (heads_.size() - 1)]; }

  Scratch place_memory_, head_memory_;
  std::span<int32_t> links_, places_, heads_;
};

}  // namespace

bool Shuffle::advance(size_t) {
  // Drawing a little ahead lets the misses of many swaps overlap.
  std::array<int32_t, 64> others;
  int32_t* const order = order_.data();
  for (size_t start = 0; start < order_.size(); start += others.size()) {
    const size_t count = std::min(others.size(), order_.size() - start);
    for (size_t at = 0; at < count; ++at) prefetch(order + (others[at] = swapped_with(key_, start + at)));
    for (size_t at = 0; at < count; ++at) {
      order[start + at] = order[others[at]];
      order[others[at]] = first_ + static_cast<int32_t>(start + at);
    }
  }
  return false;
}

void shuffle_part(std::span<int32_t> order, int32_t first, uint64_t key, int32_t start, int32_t rows,
                  std::span<int64_t> picks) {
  require(picks.size() == order.size() && start >= 0 && std::ssize(order) <= int64_t{rows} - start,
          "The places lie outside the shuffle.");
  Places places(order);
  auto left = static_cast<int32_t>(order.size());
  for (int32_t entry = 0; entry < left; ++entry) places.put(entry, start + entry);
  for (int32_t row = rows - 1; row >= 0; --row) {
    const int32_t other = swapped_with(key, static_cast<size_t>(row));
    if (const int32_t entry = places.take(other); entry != kNone) {
      picks[static_cast<size_t>(--left)] = row;
      order[static_cast<size_t>(entry)] = first + left;
    }
    if (const int32_t entry = places.take(row); entry != kNone) places.put(entry, other);
  }
}

}  // namespace rowfeed
