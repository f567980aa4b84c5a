#pragma once

#include <optional>

#include "base/cursor.h"

namespace rowfeed {

// These have the numbers that Parquet gives them.
enum class PageType { DataV1, Index, Dictionary, DataV2 };
enum class Encoding {
  Plain = 0,
  PlainDictionary = 2,
  Rle = 3,
  BitPacked = 4,
  DeltaBinaryPacked = 5,
  DeltaLengthByteArray = 6,
  DeltaByteArray = 7,
  RleDictionary = 8,
  ByteStreamSplit = 9,
};

struct PageHeader {
  size_t start;  // in the file
  size_t length;
  PageType type;
  size_t size, raw_size;  // of the page: as it is stored, and once decompressed
  std::optional<uint32_t> checksum;
  size_t values = 0;
  Encoding encoding = Encoding::Plain;
  // A page of version 1 compresses its levels with its values. Very old writers packed them without runs.
  Encoding definition_encoding = Encoding::Rle, repetition_encoding = Encoding::Rle;
  // In a page of version 2, the levels lie before the values, and are never compressed.
  size_t repetition_size = 0, definition_size = 0;
  bool is_compressed = true;

  bool is_data() const { return type == PageType::DataV1 || type == PageType::DataV2; }
  bool uses_dictionary() const { return encoding == Encoding::RleDictionary || encoding == Encoding::PlainDictionary; }
  size_t levels_size() const { return repetition_size + definition_size; }
  size_t stop() const { return start + length + size; }
};

PageHeader read_page_header(Cursor& cursor);

}  // namespace rowfeed
