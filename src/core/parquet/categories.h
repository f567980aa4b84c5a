#pragma once

#include <vector>

#include "base/strings.h"

namespace rowfeed {

// Gives values the ids of a `Category`: 0 if unknown, from 1 on for the vocabulary, and after those the buckets.
class Categories {
 public:
  // `hashes` are those of the vocabulary. Two numbers cannot share a hash, but two strings can, so for text `words` has
  // the vocabulary too.
  Categories(Shared<const uint64_t> hashes, Strings words, uint64_t buckets);

  // `text` is the value, if the vocabulary is text.
  int64_t id_of(uint64_t hash, Bytes text = {}) const;

 private:
  static constexpr int32_t kEmpty = -1;

  Shared<const uint64_t> hashes_;
  Strings words_;
  uint64_t buckets_;
  std::vector<int32_t> table_;  // of numbers in the vocabulary, with linear probing
};

}  // namespace rowfeed
