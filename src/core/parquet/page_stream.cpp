#include "parquet/page_stream.h"

#include <vector>

#include "base/threshold.h"
#include "parquet/snappy.h"

namespace rowfeed {
namespace {

constexpr size_t kReadBytes = threshold(256 << 10, 32);

class PlainStream : public PageStream {
 public:
  explicit PlainStream(const PageBody& body) : PageStream(body) {}

 private:
  size_t seek(size_t position) override { return position; }

  void produce() override {
    const size_t size = std::min(threshold(64 << 10, 48), body_.size - produced());
    const Bytes stored = fetch(produced(), size);
    std::memcpy(extend(size).data(), stored.data(), size);
  }
};

class SnappyStream : public PageStream {
 public:
  SnappyStream(const PageBody& body, const Codecs& codecs) : PageStream(body), codecs_(codecs) {}

 private:
  size_t seek(size_t position) override {
    return blocks_.empty() ? 0 : std::min(position / snappy::kBlock, blocks_.size() - 1) * snappy::kBlock;
  }

  void produce() override {
    if (blocks_.empty() && has_blocks_) {
      Cursor header(fetch(0, std::min<size_t>(body_.size, 5)).first(std::min<size_t>(body_.size, 5)));
      has_blocks_ = header.varint() == body_.raw_size;
      blocks_.push_back(header.position());
    }
    if (has_blocks_ && produce_block()) return;
    // The blocks refer to each other, or are damaged.
    has_blocks_ = false;
    blocks_.clear();
    restart(0);
    ZstdContext unused;
    const Bytes stored = fetch(0, body_.size).first(body_.size);
    codecs_.decompress(Codec::Snappy, stored, extend(body_.raw_size), unused);
  }

  bool produce_block() {
    const size_t number = produced() / snappy::kBlock, offset = blocks_[number];
    const size_t stored = std::min(snappy::kMostStoredBlock, body_.size - offset);
    const Bytes source = fetch(offset, stored).first(stored);
    const auto taken = snappy::decompress_block(source, extend(std::min(snappy::kBlock, body_.raw_size - produced())));
    if (taken && number + 1 == blocks_.size()) blocks_.push_back(offset + *taken);
    return taken.has_value();
  }

  const Codecs& codecs_;
  bool has_blocks_ = true;
  std::vector<size_t> blocks_;  // where those that were reached start among the stored bytes
};

class ZstdStream : public PageStream {
 public:
  ZstdStream(const PageBody& body, const ZstdLibrary& library) : PageStream(body), library_(library) {}

  size_t held() const override { return PageStream::held() + context_.held(); }

  // zstd can only start at the top. Where that costs more than the stream holds, slices would take quadratic time.
  void shrink() override {
    if (given_ > threshold(held(), 200)) return;
    PageStream::shrink();
    rewind();
  }

 private:
  // zstd's own blocks have this size.
  static constexpr size_t kStep = threshold(128 << 10, 48);

  void rewind() {
    context_.reset();
    taken_ = given_ = 0;
  }

  size_t seek(size_t position) override {
    if (position < given_) rewind();
    return given_;
  }

  void produce() override {
    const auto room = extend(std::min(kStep, body_.raw_size - given_));
    ZstdLibrary::Buffer target{room.data(), room.size(), 0};
    while (target.position < target.size) {
      const size_t left = body_.size - taken_, before = target.position;
      const Bytes stored = fetch(taken_, std::min<size_t>(left, 1));
      ZstdLibrary::Buffer source{stored.data(), std::min(stored.size(), left), 0};
      const size_t outcome = library_.decompress_stream(context_.get(library_), &target, &source);
      if (library_.is_error(outcome) || (!source.position && target.position == before)) {
        throw Damaged("a page does not decompress to the size in its header");
      }
      taken_ += source.position;
    }
    given_ += room.size();
  }

  ZstdLibrary library_;
  ZstdContext context_;
  size_t taken_ = 0, given_ = 0;
};

}  // namespace

bool PageStream::can_read(Codec codec, const Codecs& codecs) {
  return codec == Codec::None || codec == Codec::Snappy || (codec == Codec::Zstd && codecs.zstd());
}

std::unique_ptr<PageStream> PageStream::open(const PageBody& body, const Codecs& codecs) {
  if (body.codec == Codec::Snappy) return std::make_unique<SnappyStream>(body, codecs);
  if (body.codec == Codec::Zstd) return std::make_unique<ZstdStream>(body, *codecs.zstd());
  return std::make_unique<PlainStream>(body);
}

Bytes PageStream::view(size_t position, size_t least) {
  if (position < start_ || position > produced()) restart(seek(position));
  while (produced() < position + least) {
    // What lies before the position makes room for what comes.
    if (const size_t passed = std::min(position - start_, size_)) {
      std::memmove(buffer_.data(), buffer_.data() + passed, size_ - passed);
      start_ += passed;
      size_ -= passed;
    }
    produce();
  }
  return {buffer_.room(0) + (position - start_), produced() - position};
}

void PageStream::shrink() {
  buffer_ = {};
  restart(0);
}

void PageStream::restart(size_t position) {
  start_ = position;
  size_ = 0;
}

std::span<Byte> PageStream::extend(size_t size) {
  // Doubling keeps the copies of a long view linear.
  const size_t wanted = size_ + size > buffer_.size() ? std::min(2 * size_ + size, body_.raw_size) : 0;
  Byte* const room = buffer_.room(wanted, size_) + size_;
  size_ += size;
  return {room, size};
}

Bytes PageStream::fetch(size_t offset, size_t least) {
  // The first read may be for no more than a page's levels.
  const size_t wanted =
      std::min(offset ? kReadBytes : threshold(snappy::kMostStoredBlock + 5, 32), body_.size - offset);
  return stored_->fetch(body_.start + offset, least, wanted);
}

}  // namespace rowfeed
