// Fetches, checks and decompresses the pages of one column chunk.
#pragma once

#include "parquet/footer.h"
#include "parquet/page_header.h"
#include "parquet/page_stream.h"
#include "parquet/sink.h"

namespace rowfeed {

// One thread's buffers, which grow to the largest page that it meets.
struct PageBuffers {
  Scratch stored, page, levels, dictionary, entries;
  ZstdContext zstd;
  size_t bytes_read = 0;

  size_t largest() const { return std::max({stored.size(), page.size(), dictionary.size()}); }
  size_t held() const { return stored.size() + page.size() + levels.size() + dictionary.size() + entries.size(); }
};

// A copy of a decompressed page, in a cache that lasts from one slice of a chunk to the next.
class KeptPage {
 public:
  // Returns the copy, if it is of the page with this header.
  std::optional<Bytes> find(const PageHeader& header) const {
    return start_ == header.start ? std::optional<Bytes>(room_.first(size_)) : std::nullopt;
  }
  bool empty() const { return !start_; }
  // Keeps nothing if the cache has no room.
  void keep(const PageHeader& header, Bytes page, Arena& cache);

 private:
  std::optional<size_t> start_;
  std::span<Byte> room_;
  size_t size_ = 0;
};

class PageReader {
 public:
  PageReader(File& file, const Chunk& chunk, const Leaf& leaf, const Codecs& codecs, PageBuffers& buffers);

  // Reads all of a small chunk in one go.
  void fetch_if_small();
  PageHeader header_at(size_t position);
  PageBody body_of(const PageHeader& header) const;

  // Returns a page's decompressed body. With `room`, that is where it lies. Otherwise it lasts until the next page of
  // its type is read, or if it was not compressed until the next read of any kind.
  Bytes read_body(const PageHeader& header, Byte* room = nullptr);
  // Returns the levels that lie before the body of a version 2 page.
  Bytes read_levels(const PageHeader& header);

  bool can_stream(const PageHeader& header) const { return PageStream::can_read(body_of(header).codec, codecs_); }
  // Makes the stream if there is none, and lets it read this chunk.
  PageStream& attach(std::unique_ptr<PageStream>& stream, const PageHeader& header);
  // Verifies the page's checksum, if it has one, and holds no more than `step` bytes at a time.
  void verify(const PageHeader& header, size_t step);

 private:
  void check_raw_size(const PageHeader& header) const;

  const Chunk& chunk_;
  const Leaf& leaf_;
  const Codecs& codecs_;
  PageBuffers& buffers_;
  size_t stop_;
  ChunkBytes stored_;
};

}  // namespace rowfeed
