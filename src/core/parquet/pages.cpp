#include "parquet/pages.h"

#include "base/threshold.h"

namespace rowfeed {
namespace {

constexpr size_t kSmallChunk = threshold(256 << 10, 300);
// Below this size, a page is given its memory without a look at the footer. Some writers get its sizes wrong.
constexpr size_t kHarmlessPage = 4 << 20;
// No encoding of a number, with its two levels, comes near this many bytes.
constexpr size_t kMostValueBytes = 32;

}  // namespace

void KeptPage::keep(const PageHeader& header, Bytes page, Arena& cache) {
  if (start_ == header.start) return;
  if (page.size() > room_.size() || !room_.data()) {
    // A chunk's pages differ a little in size.
    const size_t size = page.size() + (header.is_data() ? page.size() / 8 : 0);
    const auto offset = cache.try_claim(size + kSlack);
    if (!offset) return;
    room_ = {cache.data() + *offset, size};
  }
  std::memcpy(room_.data(), page.data(), page.size());
  start_ = header.start;
  size_ = page.size();
}

PageReader::PageReader(File& file, const Chunk& chunk, const Leaf& leaf, const Codecs& codecs, PageBuffers& buffers)
    : chunk_(chunk),
      leaf_(leaf),
      codecs_(codecs),
      buffers_(buffers),
      stop_(static_cast<size_t>(chunk.start + chunk.size)),
      stored_(file, stop_, buffers.stored, buffers.bytes_read) {}

void PageReader::fetch_if_small() {
  const auto size = static_cast<size_t>(chunk_.size);
  if (size <= kSmallChunk) stored_.view(stop_ - size, size);
}

PageHeader PageReader::header_at(size_t position) {
  Cursor cursor(stored_, position, stop_);
  const PageHeader header = read_page_header(cursor);
  // Old versions of parquet-mr give too small a size for the chunk. PyArrow knows which.
  if (header.stop() > stop_) throw Unsupported("a page that ends beyond its chunk");
  if ((leaf_.max_level && header.definition_encoding != Encoding::Rle) ||
      (leaf_.depth && header.repetition_encoding != Encoding::Rle)) {
    throw Unsupported("bit-packed levels");
  }
  if (header.type != PageType::Index) check_raw_size(header);
  return header;
}

void PageReader::check_raw_size(const PageHeader& header) const {
  const PageBody body = body_of(header);
  size_t most = most_raw_size(body.codec, body.size);
  if (body.codec != Codec::None && body.raw_size > kHarmlessPage) {
    most = std::min(most, static_cast<size_t>(chunk_.raw_size));
    if (leaf_.stored) most = std::min(most, header.values * kMostValueBytes);
  }
  if (body.raw_size > most) {
    throw Damaged("a page claims " + std::to_string(body.raw_size) + " bytes, but can have at most " +
                  std::to_string(most));
  }
}

PageBody PageReader::body_of(const PageHeader& header) const {
  const Codec codec = header.is_compressed ? static_cast<Codec>(chunk_.codec) : Codec::None;
  const size_t size = header.size - header.levels_size();
  return {codec, header.stop() - size, size, codec == Codec::None ? size : header.raw_size - header.levels_size()};
}

Bytes PageReader::read_body(const PageHeader& header, Byte* room) {
  const PageBody body = body_of(header);
  verify(header, header.size);
  const Bytes stored = stored_.view(body.start, body.size).first(body.size);
  if (!room && body.codec == Codec::None && header.is_data()) return stored;
  if (!room) room = (header.is_data() ? buffers_.page : buffers_.dictionary).room(body.raw_size);
  codecs_.decompress(body.codec, stored, {room, body.raw_size}, buffers_.zstd);
  return {room, body.raw_size};
}

Bytes PageReader::read_levels(const PageHeader& header) {
  const size_t size = header.levels_size();
  Byte* const levels = buffers_.levels.room(size);
  if (size) std::memcpy(levels, stored_.view(header.start + header.length, size).data(), size);
  return {levels, size};
}

PageStream& PageReader::attach(std::unique_ptr<PageStream>& stream, const PageHeader& header) {
  if (!stream) stream = PageStream::open(body_of(header), codecs_);
  stream->attach(stored_);
  return *stream;
}

void PageReader::verify(const PageHeader& header, size_t step) {
  if (!header.checksum) return;
  uint32_t checksum = 0;
  for (size_t at = header.stop() - header.size; at < header.stop(); at += step) {
    const size_t size = std::min(step, header.stop() - at);
    checksum = codecs_.crc32(stored_.view(at, size).first(size), checksum);
  }
  if (checksum != header.checksum) throw Damaged("a page does not match its checksum");
}

}  // namespace rowfeed
