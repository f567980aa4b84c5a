#include "parquet/values.h"

namespace rowfeed {

std::unique_ptr<ValueReader> open_values(Encoding encoding, Cursor cursor, const Leaf& leaf) {
  const bool is_text = !leaf.stored, is_bool = leaf.stored == Type::Bool;
  const size_t width = is_text ? 0 : width_of(*leaf.stored);
  switch (encoding) {
    case Encoding::Plain:
      return open_plain(cursor, leaf);
    case Encoding::PlainDictionary:
    case Encoding::RleDictionary:
      if (!is_bool) return open_dictionary_indices(cursor);
      break;
    case Encoding::Rle:
      if (is_bool) return open_rle_bools(cursor);
      break;
    case Encoding::DeltaBinaryPacked:
      if (width >= 4) return open_delta_integers(cursor, width);
      break;
    case Encoding::DeltaLengthByteArray:
      if (is_text) return open_delta_lengths(cursor);
      break;
    case Encoding::DeltaByteArray:
      if (is_text) return open_delta_strings(cursor);
      break;
    case Encoding::ByteStreamSplit:
      if (width >= 2) return open_byte_stream_split(cursor, width);
      break;
    default:
      break;
  }
  throw Unsupported("an encoding that the footer does not list");
}

}  // namespace rowfeed
