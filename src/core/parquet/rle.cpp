// The encodings whose values are in the hybrid form: RLE_DICTIONARY, and RLE for bools.
#include "parquet/hybrid.h"
#include "parquet/values.h"

namespace rowfeed {
namespace {

class HybridValues : public ValueReader {
 public:
  HybridValues(const Cursor& cursor, size_t bits) : ValueReader({}), values_(cursor, bits) {}
  void skip(size_t count) override { values_.skip(count); }

 protected:
  Cursor& cursor() override { return values_.cursor(); }

  HybridReader values_;
};

class DictionaryIndices : public HybridValues {
 public:
  using HybridValues::HybridValues;

  void read(size_t count, Sink& sink) override {
    alignas(kCacheLine) uint32_t indices[kStep + kSlack / sizeof(uint32_t)];
    while (count) {
      // Steps end with a cache line of the target, so that none is streamed in two parts.
      const size_t into_line = reinterpret_cast<uintptr_t>(sink.out) % kCacheLine / sink.leaf.width();
      const size_t step = std::min(count, kStep - into_line);
      values_.read(indices, step);
      sink.entries(indices, step);
      count -= step;
    }
  }
};

class RleBools : public HybridValues {
 public:
  using HybridValues::HybridValues;

  void read(size_t count, Sink& sink) override {
    Byte bools[kStep + kSlack];
    for (size_t step; (step = std::min(count, kStep)); count -= step) {
      values_.read(bools, step);
      if (*std::max_element(bools, bools + step) > 1) throw Damaged("a bool is neither true nor false");
      sink.numbers(bools, step);
    }
  }
};

}  // namespace

std::unique_ptr<ValueReader> open_dictionary_indices(Cursor cursor) {
  const auto bits = cursor.read<Byte>();
  if (bits > 32) throw Damaged("dictionary indices are wider than 32 bits");
  return std::make_unique<DictionaryIndices>(cursor, bits);
}

std::unique_ptr<ValueReader> open_rle_bools(Cursor cursor) {
  const size_t size = cursor.read<uint32_t>();
  return std::make_unique<RleBools>(cursor.section(std::min(size, cursor.left())), 1);
}

}  // namespace rowfeed
