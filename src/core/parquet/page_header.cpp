// The numbers of fields are those of parquet.thrift.
#include "parquet/page_header.h"

#include <array>

#include "parquet/thrift.h"

namespace rowfeed {
namespace {

constexpr int64_t kMostPageBytes = 1 << 30;

// The first fields of a struct, by their numbers. What is absent, or no integer, is -1.
struct Integers : std::array<int64_t, 7> {
  Integers() { fill(-1); }
  void note(int number, thrift::Value& field) {
    if (0 <= number && number < std::ssize(*this)) (*this)[static_cast<size_t>(number)] = field.integer();
  }
};

Encoding encoding_of(int64_t number) { return static_cast<Encoding>(std::clamp<int64_t>(number, -1, 255)); }

}  // namespace

PageHeader read_page_header(Cursor& cursor) {
  PageHeader header{};
  header.start = cursor.position();
  Integers page, inner;
  thrift::Value::root(cursor).fields([&](int number, thrift::Value& field) {
    if (number == 4) header.checksum = static_cast<uint32_t>(field.integer());
    if (number < 4) page.note(number, field);
    if (number != 5 && number != 7 && number != 8) return;
    field.fields([&](int inner_number, thrift::Value& value) {
      inner.note(inner_number, value);
      if (number == 8 && inner_number == 7) header.is_compressed = !value.is_false();
    });
  });
  header.length = cursor.position() - header.start;

  const int64_t type = page[1], raw_size = page[2], size = page[3];
  if (size < 0 || size > 2 * kMostPageBytes || raw_size < 0 || raw_size > kMostPageBytes) {
    throw Damaged("a page's size is negative, or beyond the limit of 1 GiB");
  }
  if (type < 0 || type > static_cast<int>(PageType::DataV2)) throw Damaged("a page is of an unknown type");
  header.type = static_cast<PageType>(type);
  header.size = static_cast<size_t>(size);
  header.raw_size = static_cast<size_t>(raw_size);
  if (header.type == PageType::Index) return header;

  if (inner[1] < 0 || inner[1] > INT32_MAX) throw Damaged("a page header lacks its number of values");
  header.values = static_cast<size_t>(inner[1]);
  header.encoding = encoding_of(inner[header.type == PageType::DataV2 ? 4 : 2]);
  if (header.type == PageType::DataV1) {
    header.definition_encoding = encoding_of(inner[3]);
    header.repetition_encoding = encoding_of(inner[4]);
  } else if (header.type == PageType::DataV2) {
    const int64_t definitions = inner[5], repetitions = inner[6], most = std::min(size, raw_size);
    if (definitions < 0 || repetitions < 0 || definitions > most || repetitions > most - definitions) {
      throw Damaged("a page's levels are larger than the page");
    }
    header.definition_size = static_cast<size_t>(definitions);
    header.repetition_size = static_cast<size_t>(repetitions);
    if (header.levels_size() == header.size) header.is_compressed = false;
  }
  return header;
}

}  // namespace rowfeed
