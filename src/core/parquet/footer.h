// Reads a footer's row groups into tables.
//
// PyArrow's metadata objects cost microseconds a chunk to visit, with the GIL held, and hundreds of bytes a chunk to
// keep.
#pragma once

#include <utility>
#include <vector>

#include "base/bytes.h"

namespace rowfeed {

// What a footer says of one leaf of one row group. Python sees these as a structured array.
struct Chunk {
  int64_t start = -1;
  int64_t data_start = -1;  // of the pages after the dictionary; unchecked, so only a hint
  int64_t size = -1;
  int64_t raw_size = -1;  // of its pages, once decompressed
  int64_t values = -1;    // including nulls, and one for each empty list
  int64_t nulls = -1;     // -1 if the writer did not say
  int64_t codec = -1;
  int64_t encodings = 0;      // a bit for each
  int64_t offset_index = -1;  // where the page index lies, or -1
  int64_t offset_index_size = -1;
};

// A node of the schema's tree, which is listed depth first. What is absent is -1.
struct SchemaElement {
  int64_t physical = -1, repetition = -1, children = -1;
};

// Where the parts of a footer lie that PyArrow interprets, as starts and stops.
struct Outline {
  std::pair<size_t, size_t> schema, arrow_schema;
};

struct Footer {
  Outline outline;
  std::vector<SchemaElement> elements;
  std::vector<int64_t> rows;  // [groups]
  std::vector<Chunk> chunks;  // [groups, leaves]
};

Outline outline_footer(Bytes footer);
// `data_size` is the number of bytes in the file before the footer.
Footer read_footer(Bytes footer, int64_t data_size);

}  // namespace rowfeed
