// DELTA_BINARY_PACKED, and the two encodings of strings that are built on it.
#include <numeric>
#include <vector>

#include "parquet/hybrid.h"
#include "parquet/values.h"

namespace rowfeed {
namespace {

// Writers count on sums that wrap around, so all arithmetic is unsigned.
class DeltaReader {
 public:
  explicit DeltaReader(const Cursor& cursor) : packed_{cursor} {
    const uint64_t block = packed_.cursor.varint(), miniblocks = packed_.cursor.varint();
    left_ = packed_.cursor.varint();
    last_ = static_cast<uint64_t>(packed_.cursor.zigzag());
    if (!miniblocks || miniblocks > block || miniblocks > 1 << 16 || block > INT32_MAX || block % (8 * miniblocks)) {
      throw Damaged("a block of deltas has an impossible size");
    }
    miniblock_size_ = block / miniblocks;
    widths_.resize(miniblocks);
    miniblock_ = miniblocks;
  }

  Cursor& cursor() { return packed_.cursor; }

  template <class Word>
  void read(Word* target, size_t count) {
    if (count > left_) throw Damaged("a page has fewer values than its header says");
    left_ -= count;
    if (count && std::exchange(is_at_first_, false)) {
      *target++ = static_cast<Word>(last_);
      --count;
    }
    while (count) {
      const size_t taken = available(count), bits = packed_.bits;
      const Byte* const data = packed_.peek(taken);
      const uint64_t mask = bits < 64 ? (uint64_t{1} << bits) - 1 : ~uint64_t{0}, least = least_;
      uint64_t value = last_;
      for (size_t at = 0, bit = packed_.first_bit(); at < taken; ++at, bit += bits) {
        uint64_t word = load<uint64_t>(data + bit / 8) >> bit % 8;
        if (bits > 57) word |= uint64_t{data[bit / 8 + 8]} << 1 << (63 - bit % 8);
        value += least + (word & mask);
        target[at] = static_cast<Word>(value);
      }
      last_ = value;
      advance(taken);
      target += taken;
      count -= taken;
    }
  }

  // Returns a cursor at whatever follows the values. None may have been read.
  Cursor after() const {
    DeltaReader rest = *this;
    for (size_t deltas = left_ ? left_ - 1 : 0; deltas;) {
      deltas -= rest.available(deltas);
      rest.advance(rest.in_miniblock_);
    }
    return rest.cursor();
  }

 private:
  size_t available(size_t most) {
    if (!in_miniblock_) {
      if (miniblock_ == widths_.size()) {
        least_ = static_cast<uint64_t>(packed_.cursor.zigzag());
        std::memcpy(widths_.data(), packed_.cursor.take(widths_.size()), widths_.size());
        miniblock_ = 0;
      }
      packed_.bits = widths_[miniblock_++];
      if (packed_.bits > 64) throw Damaged("deltas are wider than 64 bits");
      in_miniblock_ = miniblock_size_;
    }
    return std::min(most, in_miniblock_);
  }

  void advance(size_t count) {
    packed_.advance(count);
    in_miniblock_ -= count;
  }

  PackedBits packed_;
  size_t left_, miniblock_size_, miniblock_, in_miniblock_ = 0;
  std::vector<Byte> widths_;  // of the block's miniblocks
  uint64_t last_, least_ = 0;
  bool is_at_first_ = true;
};

template <class Word>
class DeltaIntegers : public ValueReader {
 public:
  explicit DeltaIntegers(const Cursor& cursor) : ValueReader({}), values_(cursor) {}
  void skip(size_t count) override { pass(count, nullptr); }
  void read(size_t count, Sink& sink) override { pass(count, &sink); }

 private:
  Cursor& cursor() override { return values_.cursor(); }

  void pass(size_t count, Sink* sink) {
    Word values[kStep];
    for (size_t step; (step = std::min(count, kStep)); count -= step) {
      values_.read(values, step);
      if (sink) sink->numbers(reinterpret_cast<const Byte*>(values), step);
    }
  }

  DeltaReader values_;
};

// All lengths, and then all bytes.
class DeltaLengths : public ValueReader {
 public:
  explicit DeltaLengths(const Cursor& cursor) : ValueReader({}), lengths_(cursor) { cursor_ = lengths_.after(); }

  void attach(ByteSource& head, ByteSource& body) override {
    lengths_.cursor().attach(head);
    cursor_.attach(body);
  }

  void skip(size_t count) override {
    uint32_t lengths[kStep];
    for (size_t step; (step = std::min(count, kStep)); count -= step) {
      lengths_.read(lengths, step);
      cursor_.skip(std::accumulate(lengths, lengths + step, size_t{0}));
    }
  }

  void read(size_t count, Sink& sink) override {
    uint32_t lengths[kStep];
    for (size_t step; (step = std::min(count, kStep)); count -= step) {
      lengths_.read(lengths, step);
      for (const size_t size : std::span(lengths, step)) sink.text({cursor_.take(size), size});
    }
  }

 protected:
  DeltaReader lengths_;
};

// How much each string shares with the one before it, and then the rests of all, with their lengths.
class DeltaStrings : public DeltaLengths {
 public:
  explicit DeltaStrings(DeltaReader shared) : DeltaLengths(shared.after()), shared_(std::move(shared)) {}

  void attach(ByteSource& head, ByteSource& body) override {
    shared_.cursor().attach(head);
    DeltaLengths::attach(head, body);
  }

  void skip(size_t count) override { pass(count, nullptr); }
  void read(size_t count, Sink& sink) override { pass(count, &sink); }

 private:
  void pass(size_t count, Sink* sink) {
    uint32_t shared[kStep], rests[kStep];
    for (size_t step; (step = std::min(count, kStep)); count -= step) {
      shared_.read(shared, step);
      lengths_.read(rests, step);
      for (size_t at = 0; at < step; ++at) {
        if (shared[at] > last_.size()) throw Damaged("a string shares more than the one before it has");
        const Byte* const rest = cursor_.take(rests[at]);
        last_.resize(shared[at]);
        last_.insert(last_.end(), rest, rest + rests[at]);
        if (sink) sink->text(last_);
      }
    }
  }

  DeltaReader shared_;
  std::vector<Byte> last_;
};

}  // namespace

std::unique_ptr<ValueReader> open_delta_integers(Cursor cursor, size_t width) {
  if (width == 4) return std::make_unique<DeltaIntegers<uint32_t>>(cursor);
  return std::make_unique<DeltaIntegers<uint64_t>>(cursor);
}

std::unique_ptr<ValueReader> open_delta_lengths(Cursor cursor) { return std::make_unique<DeltaLengths>(cursor); }

std::unique_ptr<ValueReader> open_delta_strings(Cursor cursor) {
  return std::make_unique<DeltaStrings>(DeltaReader(cursor));
}

}  // namespace rowfeed
