#include "gather/expansions.h"

#include <algorithm>
#include <numeric>

#include "base/errors.h"
#include "base/simd.h"

namespace rowfeed {
namespace {

// All lists of a row must have the same number of whole elements.
size_t count_elements(const Expansion& expansion, const Rows& samples, size_t sample) {
  std::optional<size_t> elements;
  for (const Copy& copy : expansion.program.copies) {
    const auto& matrix = std::get<MatrixCopy>(copy);
    for (const Member& member : matrix.members) {
      require(member.field.is_list && member.count, "Only lists of something have elements.");
      const size_t length = samples.window.spans(member.field)[samples.slot(sample)].size();
      if (!elements) elements = length / member.count;
      if (length == *elements * member.count) continue;
      throw Fault{.kind = Fault::Kind::WrongLength, .length = length, .expected = *elements * member.count}.at(
          samples.segment, samples.slot(sample), member.field.number, matrix.buffer);
    }
  }
  return elements.value_or(0);
}

ROWFEED_KERNEL void find_neighbours(int64_t own, const int64_t* run, std::span<const int64_t> offsets,
                                    int32_t* __restrict slots, Byte* __restrict mask) {
  const auto before = static_cast<int32_t>(run[0] - own), after = static_cast<int32_t>(run[1] - 1 - own);
  for (size_t at = 0; at < offsets.size(); ++at) {
    const auto wanted = static_cast<int32_t>(offsets[at]), found = std::min(std::max(wanted, before), after);
    slots[at] = static_cast<int32_t>(own) + found;
    mask[at] = found == wanted;
  }
}

void append_targets(size_t before, size_t count, size_t target, ExpandedRows& rows) {
  if (!before) rows.first_target = target;
  if (rows.targets.empty() && target == rows.first_target + before) return;
  const bool have_counted_up = rows.targets.empty();
  rows.targets.resize(before + count);
  int64_t* const targets = rows.targets.data();
  if (have_counted_up) std::iota(targets, targets + before, static_cast<int64_t>(rows.first_target));
  std::iota(targets + before, targets + before + count, static_cast<int64_t>(target));
}

}  // namespace

// The binary searches have no branches, since the slots of a shuffle are unpredictable. They go in step, so that none
// waits for its own last load.
std::vector<const int64_t*> find_runs(const Expansion& expansion, const Rows& samples) {
  if (expansion.of != Expansion::Of::Neighbours) return {};
  const std::span<const int64_t> edges = samples.window.run_edges.at(expansion.runs);
  std::vector<const int64_t*> runs(samples.count, edges.data());
  for (size_t left = edges.size() - 1; left > 1; left -= left / 2) {
    for (size_t at = 0; at < runs.size(); ++at) {
      // The sign of a difference is a mask that the compiler does not turn back into a branch.
      const int64_t is_reached = (runs[at][left / 2] - 1 - samples.slots[at]) >> 63;
      runs[at] += static_cast<int64_t>(left / 2) & is_reached;
    }
  }
  return runs;
}

size_t expanded_length(const Expansion& expansion, const Rows& samples, size_t sample) {
  if (expansion.of == Expansion::Of::Neighbours) return expansion.offsets.size();
  if (expansion.of == Expansion::Of::Elements) return count_elements(expansion, samples, sample);
  require(!samples.window.sample_edges.empty(), "The window's samples have no ranges.");
  size_t length = 0;
  for (const SlotRange& range : samples.window.ranges_of(samples.samples[sample]))
    length += static_cast<size_t>(range.count);
  return length;
}

void append_rows(const Expansion& expansion, const Rows& samples, size_t sample, size_t first, size_t count,
                 size_t target, ExpandedRows& rows, Byte* mask) {
  const size_t before = rows.slots.size();
  const int32_t own = samples.slots[sample];
  rows.slots.resize(before + count, own);
  append_targets(before, count, target, rows);
  int32_t* slots = &rows.slots[before];
  if (expansion.of == Expansion::Of::Neighbours) {
    return vectorized<find_neighbours>(int64_t{own}, rows.runs[sample],
                                       std::span(expansion.offsets).subspan(first, count), slots, mask);
  }
  std::memset(mask, 1, count);
  if (expansion.of == Expansion::Of::Elements) {
    rows.elements.resize(before + count);
    std::iota(&rows.elements[before], &rows.elements[before] + count, static_cast<uint32_t>(first));
    return;
  }
  for (const SlotRange& range : samples.window.ranges_of(samples.samples[sample])) {
    const size_t skipped = std::min(first, static_cast<size_t>(range.count));
    const size_t taken = std::min(count, static_cast<size_t>(range.count) - skipped);
    std::iota(slots, slots + taken, static_cast<int32_t>(static_cast<size_t>(range.first) + skipped));
    slots += taken;
    first -= skipped;
    count -= taken;
  }
}

}  // namespace rowfeed
