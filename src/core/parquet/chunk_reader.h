// The direct decoder: it reads any rows of one column chunk, in ascending order.
#pragma once

#include "parquet/data_page.h"

namespace rowfeed {

// What is known of a chunk that is read in slices, so that the next slice need not start over.
struct Bookmark {
  struct PageStart {
    size_t position;      // in the file
    size_t rows, values;  // that begin before it
  };

  // Returns the last known page that starts no later than the row does.
  const PageStart* page_before(size_t row) const;
  // The cache has been emptied.
  void forget_cache();

  std::vector<PageStart> pages;
  KeptPage dictionary, page;
  // The place in a large page at which the last slice stopped.
  std::unique_ptr<DataPage> place;
  size_t row = 0, values = 0;
  size_t charged = 0;  // to the cache, for the memory of that page's streams
};

// All that one thread needs to decode.
struct DecoderBuffers : PageBuffers {
  StripBuffers strip;
  alignas(kCacheLine) Byte dense[Strip::kMostSlots * sizeof(uint64_t) + kSlack];
};

// What a reader is to read, and what it may use.
struct ChunkTask {
  File& file;
  const Chunk& chunk;
  const Leaf& leaf;
  size_t rows;   // of the row group
  bool is_flat;  // each slot counts as a row, whichever list it is in
  const Codecs& codecs;
  DecoderBuffers& buffers;
  Arena& window;
  // Both are null if every row of the chunk will be read.
  Bookmark* bookmark;
  Arena* cache;
};

class ChunkReader {
 public:
  explicit ChunkReader(const ChunkTask& task);

  // Moves on to a row, which must not lie before the last one that was read.
  void seek(size_t row);
  // `marks` is null if the leaf has none. With `streams`, the values will not be read soon.
  void read_scalars(size_t rows, Byte* values, Byte* marks, bool streams);
  void read_lists(std::span<Span> spans);
  // Checks the end of the chunk if that was reached, and otherwise leaves the bookmark.
  void finish();

 private:
  class Lists;

  bool has_lists() const { return leaf_.depth && !task_.is_flat; }
  // Returns whether there is another slot. If so, `page_` has it.
  bool find_slot();
  void open_values();
  void read_dictionary();
  // Decodes the last `slots` slots that the page has passed. `visit` gets each strip, and the number of its first slot.
  template <class Visit>
  void decode(size_t slots, Byte* values, Byte* marks, bool streams, Visit&& visit);
  void decode_values(const Strip& strip, Byte* values, bool streams);
  void write_marks(const Strip& strip, Byte* marks) const;

  ChunkTask task_;
  const Leaf& leaf_;
  PageReader pages_;
  Heap heap_;
  Bookmark own_bookmark_;
  Bookmark& bookmark_;

  std::unique_ptr<DataPage> page_;
  size_t next_page_;
  size_t row_ = 0, values_ = 0;  // the rows that have begun, and the slots up to the end of the page
  std::optional<Dictionary> dictionary_;
  std::optional<std::pair<PageHeader, Bytes>> dictionary_to_keep_;
  std::vector<Byte> pattern_;  // the repetition levels of lists of the inner shape, several times over
};

}  // namespace rowfeed
