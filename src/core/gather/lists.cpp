// Copies lists of any length, padded or end to end.
#include "gather/transfer.h"

namespace rowfeed {

void copy(const ListCopy& list, const Rows& rows, Workbench& bench) {
  const Output& output = bench.outputs[list.buffer];
  const Layout& layout = *output.spec.layout;
  const Transfer transfer(list.field, list.missing, output.spec.type, rows.segment, bench);
  const size_t width = width_of(output.spec.type), stored_width = width_of(list.field.type);
  const Byte* const memory = rows.window.memory.data();
  const Span* const spans = rows.window.spans(list.field);
  const auto span_after = [&](size_t row) { return spans + rows.slot(std::min(row, rows.count + rows.ahead - 1)); };

  LineWriter values(output.entry(0)), marks(bench.outputs[list.mask.value_or(list.buffer)].entry(0));
  const uint64_t blank = output.blank_bits();
  const auto pad = [&](size_t count) {
    values.repeat(blank, width, count);
    if (list.mask) marks.repeat(0, 1, count);
  };
  for (size_t row = 0; row < rows.count; ++row) {
    prefetch(span_after(row + 16));
    if (const Span& coming = *span_after(row + 2); coming.length > 0) {
      prefetch_list(memory + coming.values, coming.size() * stored_width);
      if (coming.marks >= 0) prefetch(memory + coming.marks);
    }
    const Span& span = spans[rows.slot(row)];
    const size_t start = output.start(rows.target(row)), room = output.start(rows.target(row) + 1) - start;
    const size_t count = std::min(span.size(), room), skipped = layout.keeps_last ? span.size() - count : 0;
    values.seek(output.entry(start));
    if (list.mask) marks.seek(bench.outputs[*list.mask].entry(start));

    if (layout.pads_left) pad(room - count);
    if (count) {
      Values kept{memory + span.values + skipped * stored_width,
                  span.marks < 0 ? nullptr : memory + span.marks + skipped, count};
      if (list.has_levels) marks.append(std::exchange(kept.marks, nullptr), count);
      if (auto fault = transfer(kept, values, list.mask && !list.has_levels ? &marks : nullptr)) {
        throw fault->at(rows.segment, rows.slot(row), list.field.number, list.buffer);
      }
    }
    if (!layout.pads_left) pad(room - count);
  }
}

void copy(const ListPresence& presence, const Rows& rows, Workbench& bench) {
  const Span* const spans = rows.window.spans(presence.field);
  for (size_t row = 0; row < rows.count; ++row) {
    *bench.outputs[presence.buffer].entry(rows.target(row)) = spans[rows.slot(row)].length != Span::kNull;
  }
}

}  // namespace rowfeed
