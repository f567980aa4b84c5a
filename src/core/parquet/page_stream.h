// Decompresses a page a little at a time.
//
// DuckDB and Polars write pages of 100 MB. A shuffle takes a row group in slices, and would otherwise hold all of such
// a page, and decompress it anew for each slice. A stream also gives the levels at the front of a page cheaply.
#pragma once

#include "parquet/codecs.h"
#include "parquet/file.h"

namespace rowfeed {

// The part of a page that its codec has compressed.
struct PageBody {
  Codec codec;
  size_t start, size;  // in the file
  size_t raw_size;
};

class PageStream : public ByteSource {
 public:
  static bool can_read(Codec codec, const Codecs& codecs);
  // The stream can be read once it is attached.
  static std::unique_ptr<PageStream> open(const PageBody& body, const Codecs& codecs);

  // It goes on with these bytes. A stream lasts longer than the task that reads its chunk.
  void attach(ChunkBytes& stored) { stored_ = &stored; }
  Bytes view(size_t position, size_t least) override;

  virtual size_t held() const { return buffer_.size(); }
  // Frees what it holds. It can still go on, but may have to do much again.
  virtual void shrink();

 protected:
  explicit PageStream(const PageBody& body) : body_(body) {}

  // Returns the position nearest before `position` from which `produce` can go on, and moves there.
  virtual size_t seek(size_t position) = 0;
  // Appends some bytes by way of `extend`.
  virtual void produce() = 0;

  // Returns room for the next `size` bytes.
  std::span<Byte> extend(size_t size);
  Bytes fetch(size_t offset, size_t least);
  size_t produced() const { return start_ + size_; }
  // Forgets what it holds, and goes on at `position`.
  void restart(size_t position);

  PageBody body_;

 private:
  ChunkBytes* stored_ = nullptr;
  Scratch buffer_;
  size_t start_ = 0, size_ = 0;  // of the bytes in the buffer
};

}  // namespace rowfeed
