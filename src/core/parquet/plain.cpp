// The PLAIN encoding.
#include "parquet/values.h"

namespace rowfeed {
namespace {

class PlainNumbers : public ValueReader {
 public:
  PlainNumbers(const Cursor& cursor, size_t width) : ValueReader(cursor), width_(width) {}
  void skip(size_t count) override { cursor_.skip(count * width_); }
  void read(size_t count, Sink& sink) override { sink.numbers(cursor_.take(count * width_), count); }

 private:
  size_t width_;
};

class PlainBools : public ValueReader {
 public:
  using ValueReader::ValueReader;

  void skip(size_t count) override {
    cursor_.skip((bit_ + count) / 8);
    bit_ = (bit_ + count) % 8;
  }

  void read(size_t count, Sink& sink) override {
    const Byte* const bits = cursor_.peek((bit_ + count + 7) / 8);
    for (size_t bit = bit_; bit < bit_ + count; ++bit) *sink.out++ = bits[bit / 8] >> bit % 8 & 1;
    skip(count);
  }

 private:
  size_t bit_ = 0;
};

class PlainStrings : public ValueReader {
 public:
  using ValueReader::ValueReader;

  void skip(size_t count) override {
    while (count--) cursor_.skip(cursor_.read<uint32_t>());
  }

  void read(size_t count, Sink& sink) override {
    while (count--) {
      const size_t size = cursor_.read<uint32_t>();
      sink.text({cursor_.take(size), size});
    }
  }
};

}  // namespace

std::unique_ptr<ValueReader> open_plain(Cursor cursor, const Leaf& leaf) {
  if (!leaf.stored) return std::make_unique<PlainStrings>(cursor);
  if (leaf.stored == Type::Bool) return std::make_unique<PlainBools>(cursor);
  return std::make_unique<PlainNumbers>(cursor, width_of(*leaf.stored));
}

}  // namespace rowfeed
