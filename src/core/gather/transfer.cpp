#include "gather/transfer.h"

namespace rowfeed {
namespace {

// Copies floats with 0 for each NaN, whose presence it clears. Returns whether all are present.
template <class Word>
ROWFEED_KERNEL bool drop_nans(const Byte* __restrict values, size_t count, Byte* __restrict cleaned,
                              Byte* __restrict presence) {
  constexpr Word kMagnitude = static_cast<Word>(-1) >> 1;
  constexpr auto kInfinity = static_cast<Word>(sizeof(Word) == 2   ? 0x7C00
                                               : sizeof(Word) == 4 ? 0x7F800000
                                                                   : 0x7FF0ull << 48);
  Byte all = 1;
  for (size_t at = 0; at < count; ++at) {
    const auto bits = load<Word>(values + at * sizeof(Word));
    const Byte is_number = (bits & kMagnitude) <= kInfinity;
    store(cleaned + at * sizeof(Word), is_number ? bits : Word{0});
    all &= presence[at] &= is_number;
  }
  return all;
}

template <class Word>
ROWFEED_KERNEL void fill_absent(Byte* __restrict values, const Byte* __restrict presence, size_t count, Word filler) {
  for (size_t at = 0; at < count; ++at) {
    const auto value = load<Word>(values + at * sizeof(Word));
    store(values + at * sizeof(Word), presence[at] ? value : filler);
  }
}

ROWFEED_KERNEL void add_segment(Byte* offsets, size_t count, uint64_t segment) {
  for (size_t at = 0; at < count * sizeof(TextOffset); at += sizeof(TextOffset)) {
    const auto offset = load<TextOffset>(offsets + at);
    store(offsets + at, offset ? offset | segment << kTextOffsetBits : 0);
  }
}

}  // namespace

Fault changed_value(Type type, const Byte* values, size_t place) {
  Fault fault{.kind = Fault::Kind::ChangedValue, .slot = place, .type = type};
  std::memcpy(&fault.bits, values + place * width_of(type), width_of(type));
  return fault;
}

std::optional<Fault> Transfer::operator()(Values values, Byte* target, Byte* mask) const {
  auto [data, presence, count] = values;
  if (checks_nan()) {
    Byte* const cleaned = bench_.cleaned.room(count * width_of(field_.type));
    Byte* const numbers = bench_.presence.room(count);
    presence ? std::memcpy(numbers, presence, count) : std::memset(numbers, 1, count);
    const bool has_all = with_word(width_of(field_.type), [&]<class Word>(Word) {
      return vectorized<drop_nans<Word>>(values.data, values.count, cleaned, numbers);
    });
    data = cleaned;
    presence = has_all ? nullptr : numbers;
  }
  if (const size_t place = cast(field_.type, to_, data, target, count); place < count) {
    return changed_value(field_.type, data, place);
  }
  if (field_.is_text) vectorized<add_segment>(target, count, segment_);
  if (const auto* absent = presence ? static_cast<const Byte*>(std::memchr(presence, 0, count)) : nullptr) {
    if (missing_.is_refused) return Fault{.kind = Fault::Kind::Null, .slot = static_cast<size_t>(absent - presence)};
    with_word(width_of(to_), [&, present = presence]<class Word>(Word) {
      vectorized<fill_absent<Word>>(target, present, values.count, static_cast<Word>(missing_.fill));
    });
  }
  if (mask) presence ? std::memcpy(mask, presence, count) : std::memset(mask, 1, count);
  return std::nullopt;
}

std::optional<Fault> Transfer::operator()(Values values, LineWriter& target, LineWriter* mask) const {
  const size_t width = width_of(to_);
  if (is_plain() && !values.marks) {
    target.append(values.data, values.count * width);
    if (mask) mask->repeat(1, 1, values.count);
    return std::nullopt;
  }
  for (size_t done = 0; done < values.count;) {
    const size_t count = std::min(values.count - done, LineWriter::kPiece / width);
    const Values piece{values.data + done * width_of(field_.type), values.marks ? values.marks + done : nullptr, count};
    if (auto fault = (*this)(piece, target.room(count * width), mask ? mask->room(count) : nullptr)) {
      fault->slot += done;
      return fault;
    }
    done += count;
  }
  return std::nullopt;
}

}  // namespace rowfeed
