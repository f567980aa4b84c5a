#include "parquet/sink.h"

namespace rowfeed {
namespace {

ROWFEED_KERNEL uint32_t largest(const uint32_t* indices, size_t count) {
  uint32_t most = 0;
  for (size_t at = 0; at < count; ++at) most = std::max(most, indices[at]);
  return most;
}

// Plain loads beat the processor's gather instruction.
template <class Word>
void look_up(const uint32_t* indices, size_t count, const Byte* table, Byte* target) {
#pragma GCC unroll 8
  for (size_t at = 0; at < count; ++at) {
    store(target + at * sizeof(Word), load<Word>(table + size_t{indices[at]} * sizeof(Word)));
  }
}

}  // namespace

void Sink::numbers(const Byte* stored, size_t count) {
  const Type from = *leaf.stored;
  if (leaf.categories) {
    for (size_t at = 0; at < count; ++at) {
      const uint64_t word = from == Type::Int32    ? static_cast<uint64_t>(load<int32_t>(stored + 4 * at))
                            : from == Type::UInt32 ? load<uint32_t>(stored + 4 * at)
                                                   : load<uint64_t>(stored + 8 * at);
      id(leaf.categories->id_of(mix(word)));
    }
    return;
  }
  if (streams && from == leaf.type) {
    stream(out, stored, count * leaf.width());
  } else if (cast(from, *leaf.type, stored, out, count) < count) {
    throw Unsupported("a value beyond the range of its type");
  }
  out += count * leaf.width();
}

void Sink::entries(const uint32_t* indices, size_t count) {
  if (count && vectorized<largest>(indices, count) >= dictionary->entries) {
    throw Damaged("a dictionary index is out of range");
  }
  if (dictionary->page) {
    for (const uint32_t index : std::span(indices, count)) {
      const Byte* const entry = dictionary->page + dictionary->places[index];
      if (!dictionary->offsets[index]) dictionary->offsets[index] = heap.keep({entry + 4, load<uint32_t>(entry)});
    }
  }
  alignas(kCacheLine) Byte stage[kMostEntries * sizeof(uint64_t)];
  with_word(leaf.width(),
            [&]<class Word>(Word) { look_up<Word>(indices, count, dictionary->values, streams ? stage : out); });
  if (streams) stream(out, stage, count * leaf.width());
  out += count * leaf.width();
}

}  // namespace rowfeed
