#pragma once

#include <mutex>
#include <string>

#include "base/cursor.h"
#include "base/memory.h"

namespace rowfeed {

// Any thread may read from a file.
class File {
 public:
  virtual ~File() = default;
  // Fills `target`, or throws Unreadable.
  virtual void read(std::span<Byte> target, size_t offset) = 0;
  // Gives up what it holds. No read may be under way.
  virtual void close() {}
};

// One version of a file on a local disk. It is opened at its first read.
class LocalFile : public File {
 public:
  LocalFile(std::string path, int64_t size, int64_t modified_ns)
      : path_(std::move(path)), size_(size), modified_ns_(modified_ns) {}
  ~LocalFile() override { LocalFile::close(); }

  void read(std::span<Byte> target, size_t offset) override;
  void close() override;

 private:
  int descriptor();

  std::string path_;
  int64_t size_, modified_ns_;
  std::mutex opening_;
  std::atomic<int> descriptor_ = -1;
};

// The stored bytes of one column chunk, by their positions in the file. It holds those that were read last.
class ChunkBytes : public ByteSource {
 public:
  // Enough for a page header without long statistics. Each read takes this much more, and so brings the next header.
  static constexpr size_t kHeaderGuess = 256;

  ChunkBytes(File& file, size_t stop, Scratch& buffer, size_t& bytes_read)
      : file_(file), stop_(stop), buffer_(buffer), bytes_read_(bytes_read) {}

  Bytes view(size_t position, size_t least) override { return fetch(position, least, least); }
  // Like `view`, but if it has to read, it reads `wanted` bytes.
  Bytes fetch(size_t position, size_t least, size_t wanted);

 private:
  File& file_;
  size_t stop_;
  Scratch& buffer_;
  size_t& bytes_read_;
  size_t held_start_ = 0, held_stop_ = 0;
};

}  // namespace rowfeed
