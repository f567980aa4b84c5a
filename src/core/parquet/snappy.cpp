// This is the one reader of file bytes that has no Cursor: a check for each byte would halve its speed. Each element is
// checked once, against the ends of both buffers.
#include "parquet/snappy.h"

#include <array>

#include "base/cursor.h"
#include "base/simd.h"

namespace rowfeed::snappy {
namespace {

enum Kind : Byte { kLiteral, kCopy1, kCopy2, kCopy4 };

// The hot loop moves this many bytes for each element, whatever its length.
constexpr size_t kMove = 32;
// Larger output leaves the cache before it is read, so what did not compress is streamed.
constexpr size_t kCacheBytes = 2 << 20;

// What a tag byte says of its element.
struct Tag {
  uint16_t length;
  uint16_t distance_mask, distance_high;
  // The least distance at which one move makes it. A literal has distance 0, and what needs more care never qualifies.
  uint16_t least;
};

constexpr std::array<Tag, 256> kTags = [] {
  std::array<Tag, 256> tags{};
  for (unsigned byte = 0; byte < tags.size(); ++byte) {
    const unsigned kind = byte & 3, upper = byte >> 2;
    Tag& tag = tags[byte];
    tag.length = static_cast<uint16_t>(kind == kCopy1 ? (upper & 7) + 4 : upper + 1);
    if (tag.length > kMove || kind == kCopy4) {
      tag.least = 1;
    } else if (kind != kLiteral) {
      tag.least = tag.length;
      tag.distance_mask = kind == kCopy1 ? 0xFF : 0xFFFF;
      tag.distance_high = static_cast<uint16_t>(kind == kCopy1 ? byte >> 5 << 8 : 0);
    }
  }
  return tags;
}();

using Move = Byte __attribute__((vector_size(kMove)));

struct Place {
  size_t in = 0, out = 0;
};

// For each of kMove bytes, writes the stored size of a short element that would have it as its tag.
ROWFEED_KERNEL void note_sizes(const Byte* tags, Byte* sizes) {
  for (size_t at = 0; at < kMove; ++at) {
    const Byte kind = tags[at] & 3;
    sizes[at] = static_cast<Byte>(kind == kLiteral ? (tags[at] >> 2) + 2 : kind + 1);
  }
}

// Decodes elements until one is long, overlaps itself, or lies near the end of a buffer.
//
// Literals and copies alternate unpredictably, so they share a path with no branch between them. Finding the next tag
// is the slow chain. With every byte's size worked out ahead, it is one load.
ROWFEED_KERNEL Place short_elements(const Byte* source, size_t end, Byte* target, size_t size, Place place) {
  constexpr size_t kMostAhead = 1024;
  Byte sizes[kMostAhead];
  auto [in, out] = place;
  if (size < kMove) return place;
  const size_t last_out = size - kMove;
  for (size_t ahead = 2 * kMove; in + kMove < end; ahead = std::min(4 * ahead, kMostAhead)) {
    const Byte* const tags = source + in;
    const size_t count = std::min(ahead, end - kMove - in);
    for (size_t at = 0; at < count; at += kMove) note_sizes(tags + at, sizes + at);
    size_t at = 0;
    for (; at < count; at += sizes[at]) {
      const Tag& tag = kTags[tags[at]];
      const size_t distance = (load<uint16_t>(tags + at + 1) & tag.distance_mask) | tag.distance_high;
      if (distance < tag.least || distance > out || out > last_out) [[unlikely]] {
        return {in + at, out};
      }
      // GCC would turn `?:` into a branch, which halves the speed.
      const Byte* const literal_or_copy[] = {tags + at + 1, target + out - distance};
      store(target + out, load<Move>(literal_or_copy[distance != 0]));
      out += tag.length;
    }
    in += at;
  }
  return {in, out};
}

// Repeats the `distance` bytes before `to`. It may write 15 bytes too many.
ROWFEED_KERNEL void copy_back(Byte* to, size_t distance, size_t length) {
  using Half = Byte __attribute__((vector_size(16)));
  size_t done = 0;
  // While the copy overlaps itself, each step doubles the stretch that can be copied whole.
  for (; distance < sizeof(Half) && done < length; done += distance, distance *= 2) {
    store(to + done, load<Half>(to + done - distance));
  }
  for (; done < length; done += sizeof(Half)) store(to + done, load<Half>(to + done - distance));
}

ROWFEED_KERNEL std::optional<size_t> elements(const Byte* source, size_t end, Byte* target, size_t size) {
  Place place;
  size_t &in = place.in, &out = place.out;
  while (true) {
    place = short_elements(source, end, target, size, place);
    if (out == size) return in;
    if (in >= end) return std::nullopt;
    const unsigned byte = source[in++], kind = byte & 3;
    size_t length = kTags[byte].length;
    const auto number = [&](size_t bytes) {
      in += bytes;
      return load<uint64_t>(source + in - bytes) & ((uint64_t{1} << 8 * bytes) - 1);
    };
    if (kind == kLiteral) {
      if (length > 60) length = number(length - 60) + 1;
      if (in > end || length > end - in || length > size - out) return std::nullopt;
      if (length >= kBlock / 2 && size > kCacheBytes) {
        stream(target + out, source + in, length);
      } else {
        std::memcpy(target + out, source + in, length);
      }
      in += length;
    } else {
      const size_t distance = kind == kCopy1 ? number(1) | byte >> 5 << 8 : number(kind == kCopy2 ? 2 : 4);
      if (in > end || distance == 0 || distance > out || length > size - out) return std::nullopt;
      copy_back(target + out, distance, length);
    }
    out += length;
  }
}

}  // namespace

std::optional<size_t> decompress_block(Bytes source, std::span<Byte> target) {
  return vectorized<elements>(source.data(), source.size(), target.data(), target.size());
}

bool decompress(Bytes source, std::span<Byte> target) {
  Cursor header(source);
  return header.varint() == target.size() && decompress_block(source.last(header.left()), target) == header.left();
}

}  // namespace rowfeed::snappy
