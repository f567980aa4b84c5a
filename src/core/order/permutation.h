// Permutes any number of rows as a function of position, with no memory for each row.
//
// A place is written as two digits, and each round adds a hash of one digit to the other. That is a Feistel network,
// and so a bijection whatever the hash. It covers a little more than the rows, and a result beyond them is sent through
// again until it is among them (cycle walking, after Black and Rogaway).
//
// Saved states depend on every detail of it.
#pragma once

#include <vector>

#include "base/bytes.h"

namespace rowfeed {

// Some places of an endless order, in which every `rows` places are a permutation of their own.
struct Permutation {
  size_t rows;  // at most 2^31
  uint64_t key;
  std::vector<size_t> starts, counts;

  size_t size() const;
  // Returns the row at each of the places.
  std::vector<int32_t> evaluate() const;
};

}  // namespace rowfeed
