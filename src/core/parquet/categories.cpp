#include "parquet/categories.h"

#include <algorithm>

namespace rowfeed {

Categories::Categories(Shared<const uint64_t> hashes, Strings words, uint64_t buckets)
    : hashes_(std::move(hashes)), words_(std::move(words)), buckets_(buckets) {
  require(hashes_.size() < INT32_MAX && (!words_.size() || words_.size() == hashes_.size()),
          "The vocabulary is too large, or does not match its hashes.");
  table_.assign(std::bit_ceil(2 * hashes_.size() + 1), kEmpty);
  for (size_t number = 0; number < hashes_.size(); ++number) {
    size_t at = hashes_[number] & (table_.size() - 1);
    while (table_[at] != kEmpty) at = (at + 1) & (table_.size() - 1);
    table_[at] = static_cast<int32_t>(number);
  }
}

int64_t Categories::id_of(uint64_t hash, Bytes text) const {
  for (size_t at = hash & (table_.size() - 1); table_[at] != kEmpty; at = (at + 1) & (table_.size() - 1)) {
    const auto number = static_cast<size_t>(table_[at]);
    if (hashes_[number] == hash && (!words_.size() || std::ranges::equal(words_[number], text))) return table_[at] + 1;
  }
  return buckets_ ? static_cast<int64_t>(1 + hashes_.size() + hash % buckets_) : 0;
}

}  // namespace rowfeed
