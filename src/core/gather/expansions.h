// Finds the rows that a sample stands for.
#pragma once

#include "gather/rows.h"

namespace rowfeed {

// The rows of the expansions of several samples.
struct ExpandedRows {
  std::vector<const int64_t*> runs;  // for neighbours: the two edges around each of all samples
  std::vector<int32_t> slots;
  std::vector<uint32_t> elements;
  std::vector<int64_t> targets;  // or none, while they count up from `first_target`
  size_t first_target = 0;

  void clear() { slots.clear(), elements.clear(), targets.clear(); }
};

std::vector<const int64_t*> find_runs(const Expansion& expansion, const Rows& samples);
size_t expanded_length(const Expansion& expansion, const Rows& samples, size_t sample);

// Appends `count` of a sample's rows, from number `first` on, whose targets count up from `target`. For each, `mask`
// gets whether it is really the sample's own.
void append_rows(const Expansion& expansion, const Rows& samples, size_t sample, size_t first, size_t count,
                 size_t target, ExpandedRows& rows, Byte* mask);

}  // namespace rowfeed
