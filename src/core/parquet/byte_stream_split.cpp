// BYTE_STREAM_SPLIT: the first bytes of all values, then their second bytes, and so on. It needs the whole page.
#include "parquet/values.h"

namespace rowfeed {
namespace {

template <class Word>
ROWFEED_KERNEL void join_bytes(const Byte* __restrict streams, size_t stride, Byte* __restrict target, size_t count) {
  for (size_t at = 0; at < count; ++at) {
    Word value = 0;
#pragma GCC unroll 8
    for (size_t byte = 0; byte < sizeof(Word); ++byte) {
      value |= static_cast<Word>(Word{streams[byte * stride + at]} << 8 * byte);
    }
    store(target + at * sizeof(Word), value);
  }
}

class ByteStreamSplit : public ValueReader {
 public:
  ByteStreamSplit(const Cursor& cursor, size_t width)
      : ValueReader(cursor), width_(width), total_(cursor.left() / width) {
    if (cursor.left() % width) throw Damaged("a page's size is no multiple of its values' size");
  }

  void skip(size_t count) override {
    if (count > total_ - next_) throw Damaged("a page has fewer values than its header says");
    next_ += count;
  }

  void read(size_t count, Sink& sink) override {
    const Byte* streams = cursor_.peek(total_ * width_) + next_;
    skip(count);
    Byte values[kStep * sizeof(uint64_t)];
    for (size_t step; (step = std::min(count, kStep)); count -= step, streams += step) {
      with_word(width_, [&]<class Word>(Word) { vectorized<join_bytes<Word>>(streams, total_, values, step); });
      sink.numbers(values, step);
    }
  }

 private:
  size_t width_, total_, next_ = 0;
};

}  // namespace

std::unique_ptr<ValueReader> open_byte_stream_split(Cursor cursor, size_t width) {
  return std::make_unique<ByteStreamSplit>(cursor, width);
}

}  // namespace rowfeed
