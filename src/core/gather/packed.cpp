// Makes `input_ids`, `labels` and `position_ids` of a sample's ranges of tokens.
//
// A label is masked where a document starts. That serves both conventions: shifted labels are the same array, read from
// its second value on.
#include <numeric>

#include "gather/transfer.h"

namespace rowfeed {
namespace {

using Shows = PackedCopy::Shows;

constexpr int64_t kIgnored = -100;
// The marks of a list's values that are present: its first, and the others.
constexpr Byte kFirstToken = 3, kLaterToken = kFirstToken | 1 << kDefinitionBits;

// Returns the place of the first mark from `at` on that is not of a later token, or `count`.
size_t skip_later_tokens(const Byte* marks, size_t at, size_t count) {
  constexpr uint64_t kEight = kLaterToken * 0x0101010101010101;
  const auto differs = [&](size_t word) { return load<uint64_t>(marks + at + 8 * word) ^ kEight; };
  while (at + 32 <= count && !(differs(0) | differs(1) | differs(2) | differs(3))) at += 32;
  while (at < count && marks[at] == kLaterToken) ++at;
  return at;
}

class Packer {
 public:
  Packer(const PackedCopy& packed, const Rows& rows, Workbench& bench)
      : packed_(packed),
        rows_(rows),
        window_(rows.window),
        bench_(bench),
        ids_(bench.stage.room<int64_t>(packed.seq_len + 1)) {
    if (bench.ramp_length < packed.seq_len) {
      int64_t* const ramp = bench.ramp.room<int64_t>(bench.ramp_length = packed.seq_len);
      std::iota(ramp, ramp + packed.seq_len, 0);
    }
  }

  void pack(size_t row) {
    row_ = row;
    ranges_ = window_.ranges_of(rows_.samples[row]);
    if (row + 1 < rows_.count + rows_.ahead) prefetch_sample(rows_.samples[row + 1]);
    find_starts();
    read(packed_.tokens, 0);
    write_all(Shows::InputIds, ids_, packed_.tokens);
    if (packed_.labels) read(*packed_.labels, kIgnored);
    std::fill(ids_ + filled_, ids_ + packed_.seq_len + 1, kIgnored);
    for (const Field& mask : packed_.loss_masks) apply(mask);
    for (const size_t start : starts_) ids_[start] = kIgnored;
    write_all(Shows::Labels, ids_ + packed_.shifts, packed_.labels.value_or(packed_.tokens));
    for (const auto& [shows, buffer] : packed_.buffers) {
      if (shows == Shows::PositionIds) write_positions(buffer);
      if (shows != Shows::RowNumber) continue;
      LineWriter writer(bench_.outputs[buffer].entry(rows_.target(row_)));
      write(buffer, &window_.sample_numbers[static_cast<size_t>(rows_.samples[row])], 1, writer, packed_.tokens);
    }
  }

 private:
  void prefetch_sample(int32_t sample) const {
    for (const SlotRange& range : window_.ranges_of(sample)) {
      const auto first = static_cast<size_t>(range.first), count = static_cast<size_t>(range.count);
      prefetch_list(window_.values(packed_.tokens) + first * packed_.tokens.stride(), count * packed_.tokens.stride());
      if (packed_.tokens.has_marks) prefetch_list(window_.marks(packed_.tokens) + first, count);
    }
  }

  // Calls `visit` with each range's first slot, its number of slots, and its place in the row.
  template <class Visit>
  void each_range(Visit&& visit) const {
    size_t place = 0;
    for (const SlotRange& range : ranges_) {
      const size_t count = std::min(static_cast<size_t>(range.count), packed_.seq_len + 1 - place);
      if (count) visit(range, static_cast<size_t>(range.first), count, place);
      place += count;
    }
  }

  [[noreturn]] void fail(const Field& field, size_t slot) const {
    throw Fault{Fault::Kind::BadTokens}.at(rows_.segment, slot, field.number, packed_.buffers.front().second);
  }

  void find_starts() {
    starts_.clear();
    filled_ = 0;
    each_range([&](const SlotRange& range, size_t slot, size_t count, size_t place) {
      filled_ += count;
      if (range.begins_document) starts_.push_back(place);
      if (!packed_.tokens.has_marks) return;
      const Byte* const marks = window_.marks(packed_.tokens) + slot;
      for (size_t at = 0; (at = skip_later_tokens(marks, at, count)) < count; ++at) {
        if (marks[at] != kFirstToken) fail(packed_.tokens, slot + at);
        starts_.push_back(place + at);
      }
    });
    // Padding counts as one more document.
    if (filled_ <= packed_.seq_len) starts_.push_back(filled_);
  }

  void check_beside_tokens(const Field& field, size_t slot, size_t count) const {
    if (!field.has_marks || field.number == packed_.tokens.number) return;
    const Byte *const own = window_.marks(field) + slot, *const tokens = window_.marks(packed_.tokens) + slot;
    if (!std::memcmp(own, tokens, count)) return;
    fail(field, slot + static_cast<size_t>(std::mismatch(own, own + count, tokens).first - own));
  }

  void read(const Field& field, int64_t padding) {
    each_range([&](const SlotRange&, size_t slot, size_t count, size_t place) {
      check_beside_tokens(field, slot, count);
      const Byte* const values = window_.values(field) + slot * field.stride();
      const size_t misfit = cast(field.type, Type::Int64, values, reinterpret_cast<Byte*>(ids_ + place), count);
      if (misfit < count) fail(field, slot + misfit);
    });
    std::fill(ids_ + filled_, ids_ + packed_.seq_len + 1, padding);
  }

  void apply(const Field& mask) {
    each_range([&](const SlotRange&, size_t slot, size_t count, size_t place) {
      check_beside_tokens(mask, slot, count);
      float* const weights = bench_.converted.room<float>(count);
      cast(mask.type, Type::Float32, window_.values(mask) + slot * mask.stride(), reinterpret_cast<Byte*>(weights),
           count);
      for (size_t at = 0; at < count; ++at) ids_[place + at] = weights[at] == 0 ? kIgnored : ids_[place + at];
    });
  }

  void write(size_t buffer, const int64_t* values, size_t count, LineWriter& writer, const Field& origin) {
    Field widened = origin;
    widened.type = Type::Int64;
    const Missing nothing;
    const Transfer transfer(widened, nothing, bench_.outputs[buffer].spec.type, rows_.segment, bench_);
    if (auto fault = transfer({reinterpret_cast<const Byte*>(values), nullptr, count}, writer, nullptr)) {
      auto slot = static_cast<size_t>(ranges_.front().first);
      each_range([&](const SlotRange&, size_t first, size_t size, size_t place) {
        if (place <= fault->slot) slot = first + std::min(fault->slot - place, size - 1);
      });
      throw fault->at(rows_.segment, slot, origin.number, buffer);
    }
  }

  void write_all(Shows wanted, const int64_t* values, const Field& origin) {
    for (const auto& [shows, buffer] : packed_.buffers) {
      if (shows != wanted) continue;
      LineWriter writer(bench_.outputs[buffer].entry(rows_.target(row_)));
      write(buffer, values, packed_.seq_len, writer, origin);
    }
  }

  void write_positions(size_t buffer) {
    const auto* const ramp = reinterpret_cast<const int64_t*>(bench_.ramp.data());
    LineWriter writer(bench_.outputs[buffer].entry(rows_.target(row_)));
    size_t begun = 0;
    for (const size_t start : starts_) {
      write(buffer, ramp, start - begun, writer, packed_.tokens);
      begun = start;
    }
    write(buffer, ramp, packed_.seq_len - begun, writer, packed_.tokens);
  }

  const PackedCopy& packed_;
  const Rows& rows_;
  const Window& window_;
  Workbench& bench_;
  int64_t* ids_;  // first the row's tokens, and then its labels

  size_t row_ = 0, filled_ = 0;
  std::span<const SlotRange> ranges_;
  std::vector<size_t> starts_;  // ascending places of documents; some may repeat
};

}  // namespace

void copy(const PackedCopy& packed, const Rows& rows, Workbench& bench) {
  if (packed.buffers.empty()) return;
  Packer packer(packed, rows, bench);
  for (size_t row = 0; row < rows.count; ++row) packer.pack(row);
}

}  // namespace rowfeed
