#include "parquet/codecs.h"

#include <dlfcn.h>

#include <utility>

#include "base/errors.h"
#include "parquet/snappy.h"

namespace rowfeed {
namespace {

// The library stays loaded for good.
template <class Function>
bool find(const std::string& library, const char* name, Function*& function) {
  void* const handle = dlopen(library.empty() ? nullptr : library.c_str(), RTLD_LAZY | RTLD_LOCAL);
  function = handle ? reinterpret_cast<Function*>(dlsym(handle, name)) : nullptr;
  return function;
}

}  // namespace

ZstdLibrary::Context* ZstdContext::get(const ZstdLibrary& library) {
  library_ = library;
  if (!context_ && !(context_ = library.create())) throw std::bad_alloc();
  return context_;
}

void ZstdContext::reset() {
  if (context_) library_.free(std::exchange(context_, nullptr));
}

Codecs::Codecs(std::map<Codec, Decompress> callbacks, Checksum crc32, const std::string& zstd_library,
               const std::string& zlib_library)
    : callbacks_(std::move(callbacks)), crc32_(std::move(crc32)) {
  if (ZstdLibrary zstd; find(zstd_library, "ZSTD_createDCtx", zstd.create) &&
                        find(zstd_library, "ZSTD_freeDCtx", zstd.free) &&
                        find(zstd_library, "ZSTD_sizeof_DCtx", zstd.size_of) &&
                        find(zstd_library, "ZSTD_decompressDCtx", zstd.decompress) &&
                        find(zstd_library, "ZSTD_decompressStream", zstd.decompress_stream) &&
                        find(zstd_library, "ZSTD_isError", zstd.is_error)) {
    zstd_ = zstd;
  }
  if (unsigned long (*zlib)(unsigned long, const Byte*, unsigned); find(zlib_library, "crc32", zlib)) {
    crc32_ = [zlib](Bytes data, uint32_t before) {
      return static_cast<uint32_t>(zlib(before, data.data(), static_cast<unsigned>(data.size())));
    };
  }
}

void Codecs::decompress(Codec codec, Bytes source, std::span<Byte> target, ZstdContext& context) const {
  bool fits = false;
  if (codec == Codec::None) {
    fits = source.size() == target.size();
    if (fits) std::memcpy(target.data(), source.data(), source.size());
  } else if (codec == Codec::Snappy) {
    fits = snappy::decompress(source, target);
  } else if (codec == Codec::Zstd && zstd_) {
    fits = zstd_->decompress(context.get(*zstd_), target.data(), target.size(), source.data(), source.size()) ==
           target.size();
  } else if (const auto callback = callbacks_.find(codec); callback != callbacks_.end()) {
    fits = callback->second(source, target) == target.size();
  } else {
    throw Unsupported("its codec");
  }
  if (!fits)
    throw Damaged("a page does not decompress to the " + std::to_string(target.size()) + " bytes in its header");
}

size_t most_raw_size(Codec codec, size_t size) {
  switch (codec) {
    case Codec::None:
      return size;
    case Codec::Snappy:
      return 22 * size;
    case Codec::Lz4:
      return 256 * size;
    case Codec::Gzip:
      return 1032 * size;
    case Codec::Zstd:
      return (size_t{1} << 15) * size;
  }
  return SIZE_MAX;
}

}  // namespace rowfeed
