// The numbers of fields are those of parquet.thrift.
#include "parquet/footer.h"

#include <optional>
#include <string_view>

#include "parquet/thrift.h"

namespace rowfeed {
namespace {

using thrift::Value;

constexpr int64_t kMostValues = int64_t{1} << 40;

SchemaElement read_element(Value& element) {
  SchemaElement read;
  element.fields([&](int number, Value& field) {
    if (number == 1) read.physical = field.integer();
    if (number == 3) read.repetition = field.integer();
    if (number == 5) read.children = field.integer();
  });
  return read;
}

void read_column_metadata(Value& metadata, Chunk& chunk) {
  int64_t dictionary = -1;
  metadata.fields([&](int number, Value& field) {
    if (number == 2) field.items([&](Value& encoding) { chunk.encodings |= int64_t{1} << (encoding.integer() & 31); });
    if (number == 4) chunk.codec = field.integer();
    if (number == 5) chunk.values = field.integer();
    if (number == 6) chunk.raw_size = field.integer();
    if (number == 7) chunk.size = field.integer();
    if (number == 9) chunk.data_start = field.integer();
    if (number == 11) dictionary = field.integer();
    if (number == 12) {
      field.fields([&](int statistic, Value& value) {
        if (statistic == 3) chunk.nulls = value.integer();
      });
    }
  });
  // Some writers give an absent dictionary page the offset 0.
  const bool has_dictionary = dictionary > 0 && (dictionary < chunk.data_start || chunk.data_start <= 0);
  chunk.start = has_dictionary ? dictionary : chunk.data_start;
  // Some versions of cuDF wrote null counts that had wrapped around.
  if (chunk.nulls < 0 || chunk.nulls > chunk.values) chunk.nulls = -1;
}

Chunk read_chunk(Value& column) {
  Chunk chunk;
  column.fields([&](int number, Value& field) {
    if (number == 1 && field.binary().left()) throw Damaged("it describes other files, as a _metadata file does");
    if (number == 3) read_column_metadata(field, chunk);
    if (number == 4) chunk.offset_index = field.integer();
    if (number == 5) chunk.offset_index_size = field.integer();
  });
  if (chunk.codec < 0) throw Damaged("a column's metadata is missing or encrypted");
  return chunk;
}

void check_chunk(const Chunk& chunk, int64_t rows, int64_t data_size) {
  if (chunk.start < 0 || chunk.size < 0 || chunk.start > data_size || chunk.size > data_size - chunk.start) {
    throw Damaged("a column chunk lies outside the file, which may have lost bytes");
  }
  if (chunk.values < rows || chunk.values > kMostValues || chunk.raw_size < 0 || chunk.raw_size > kMostValues) {
    throw Damaged("a column chunk has an impossible size or number of values");
  }
}

void read_row_group(Value& group, int64_t data_size, Footer& footer) {
  const size_t first = footer.chunks.size();
  int64_t rows = -1;
  group.fields([&](int number, Value& field) {
    if (number == 1) field.items([&](Value& column) { footer.chunks.push_back(read_chunk(column)); });
    if (number == 3) rows = field.integer();
  });
  const auto chunks = std::span(footer.chunks).subspan(first);
  if (rows < 0 || chunks.size() * footer.rows.size() != first) throw Damaged("a row group does not match the schema");
  if (rows) {
    for (const Chunk& chunk : chunks) check_chunk(chunk, rows, data_size);
  }
  footer.rows.push_back(rows);
}

void find_arrow_schema(Value& pair, const Cursor& cursor, Outline& outline) {
  constexpr std::string_view kKey = "ARROW:schema";
  bool is_arrow = false;
  pair.fields([&](int number, Value& field) {
    const size_t start = cursor.position();
    Cursor text = field.binary();
    if (number == 1)
      is_arrow = text.left() == kKey.size() && !std::memcmp(text.take(kKey.size()), kKey.data(), kKey.size());
    if (number == 2 && is_arrow) outline.arrow_schema = {start, cursor.position()};
  });
}

// Without a `data_size`, the row groups are passed over.
Footer parse(Bytes bytes, std::optional<int64_t> data_size) {
  Footer footer;
  Cursor cursor(bytes);
  bool has_groups = false;
  Value::root(cursor).fields([&](int number, Value& field) {
    if (number == 2) {
      const size_t start = cursor.position();
      footer.elements.clear();
      field.items([&](Value& element) { footer.elements.push_back(read_element(element)); });
      footer.outline.schema = {start, cursor.position()};
    }
    has_groups |= number == 4;
    if (number == 4 && data_size) field.items([&](Value& group) { read_row_group(group, *data_size, footer); });
    if (number == 5) field.items([&](Value& pair) { find_arrow_schema(pair, cursor, footer.outline); });
  });
  if (footer.elements.empty() || !has_groups) throw Damaged("it lacks a schema or row groups");
  return footer;
}

}  // namespace

Outline outline_footer(Bytes footer) { return parse(footer, std::nullopt).outline; }

Footer read_footer(Bytes footer, int64_t data_size) { return parse(footer, data_size); }

}  // namespace rowfeed
