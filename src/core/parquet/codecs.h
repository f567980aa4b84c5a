// Decompression and checksums. All but snappy come from libraries that Python has loaded.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "base/bytes.h"

namespace rowfeed {

// These have the numbers that Parquet gives them.
enum class Codec { None = 0, Snappy = 1, Gzip = 2, Zstd = 6, Lz4 = 7 };

// The functions of zstd's stable C interface that are used here.
struct ZstdLibrary {
  struct Context;
  struct Buffer {
    const void* data;
    size_t size, position;
  };

  Context* (*create)();
  size_t (*free)(Context*);
  size_t (*size_of)(const Context*);
  size_t (*decompress)(Context*, void* target, size_t room, const void* source, size_t size);
  size_t (*decompress_stream)(Context*, Buffer* target, Buffer* source);
  unsigned (*is_error)(size_t);
};

// One thread's or one stream's state of zstd. It is made at first use.
class ZstdContext {
 public:
  ZstdContext() = default;
  ZstdContext(const ZstdContext&) = delete;
  ~ZstdContext() { reset(); }

  ZstdLibrary::Context* get(const ZstdLibrary& library);
  size_t held() const { return context_ ? library_.size_of(context_) : 0; }
  void reset();

 private:
  ZstdLibrary library_{};
  ZstdLibrary::Context* context_ = nullptr;
};

class Codecs {
 public:
  // Returns the bytes that it has written.
  using Decompress = std::function<size_t(Bytes source, std::span<Byte> target)>;
  using Checksum = std::function<uint32_t(Bytes data, uint32_t before)>;

  // The callbacks serve where the named shared libraries do not export the C functions. An empty name stands for the
  // program itself.
  Codecs(std::map<Codec, Decompress> callbacks, Checksum crc32, const std::string& zstd_library,
         const std::string& zlib_library);

  // Throws unless the source fills the target exactly. Both need kSlack.
  void decompress(Codec codec, Bytes source, std::span<Byte> target, ZstdContext& context) const;
  uint32_t crc32(Bytes data, uint32_t before) const { return crc32_(data, before); }
  const std::optional<ZstdLibrary>& zstd() const { return zstd_; }

 private:
  std::map<Codec, Decompress> callbacks_;
  Checksum crc32_;
  std::optional<ZstdLibrary> zstd_;
};

// Returns the most that `size` stored bytes can decompress to.
size_t most_raw_size(Codec codec, size_t size);

}  // namespace rowfeed
