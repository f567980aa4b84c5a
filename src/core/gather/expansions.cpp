#include "gather/expansions.h"

#include <algorithm>
#include <numeric>

#include "base/errors.h"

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

// The binary search has no branches, since the slots of a shuffle are unpredictable.
const int64_t* run_of(std::span<const int64_t> edges, int64_t slot) {
  const int64_t* first = edges.data();
  for (size_t left = edges.size() - 1; left > 1; left -= left / 2) first += first[left / 2] <= slot ? left / 2 : 0;
  return first;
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
    const int64_t* const run = run_of(samples.window.run_edges.at(expansion.runs), own);
    for (size_t at = 0; at < count; ++at) {
      const int64_t wanted = own + expansion.offsets[first + at], found = std::clamp(wanted, run[0], run[1] - 1);
      slots[at] = static_cast<int32_t>(found);
      mask[at] = found == wanted;
    }
    return;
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
