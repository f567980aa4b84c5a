// Reads a page's values, in any of the encodings. A reader notes only positions, so it can go on in another copy of
// the page, and a slice of a giant page need not start at its top.
#pragma once

#include "base/cursor.h"
#include "parquet/page_header.h"
#include "parquet/sink.h"

namespace rowfeed {

class ValueReader {
 public:
  explicit ValueReader(const Cursor& cursor) : cursor_(cursor) {}
  virtual ~ValueReader() = default;

  virtual void skip(size_t count) = 0;
  virtual void read(size_t count, Sink& sink) = 0;

  // Some encodings have a part before their values that is read beside them. It ends at the first `position`, and comes
  // from `head`. All that follows comes from `body`.
  virtual void attach(ByteSource& /*head*/, ByteSource& body) { cursor().attach(body); }
  size_t position() { return cursor().position(); }

 protected:
  // Values are taken this many at a time.
  static constexpr size_t kStep = Sink::kMostEntries;

  virtual Cursor& cursor() { return cursor_; }

  Cursor cursor_;
};

// Each of these starts at a cursor that has all of a page's values.
std::unique_ptr<ValueReader> open_plain(Cursor cursor, const Leaf& leaf);
std::unique_ptr<ValueReader> open_rle_bools(Cursor cursor);
std::unique_ptr<ValueReader> open_dictionary_indices(Cursor cursor);
std::unique_ptr<ValueReader> open_delta_integers(Cursor cursor, size_t width);
std::unique_ptr<ValueReader> open_delta_lengths(Cursor cursor);
std::unique_ptr<ValueReader> open_delta_strings(Cursor cursor);
std::unique_ptr<ValueReader> open_byte_stream_split(Cursor cursor, size_t width);

std::unique_ptr<ValueReader> open_values(Encoding encoding, Cursor cursor, const Leaf& leaf);

}  // namespace rowfeed
