// Footers, page headers, codecs and hashes.
#include <nanobind/stl/map.h>

#include "base/hashes.h"
#include "parquet/categories.h"
#include "parquet/codecs.h"
#include "parquet/footer.h"
#include "parquet/page_header.h"
#include "python/seam.h"

namespace rowfeed::python {
namespace {

// The view is good only during the call that gets it.
nb::object view_of(Bytes bytes) { return lend({{const_cast<Byte*>(bytes.data()), bytes.size()}, nullptr}); }

Codecs::Decompress decompressor(Function function) {
  return [callback = Callback(std::move(function))](Bytes source, std::span<Byte> target) {
    const WithGil gil;
    try {
      return nb::cast<size_t>(callback(view_of(source), view_of(target)));
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_MemoryError)) throw;
      return SIZE_MAX;
    }
  };
}

std::shared_ptr<Codecs> new_codecs(const std::map<int, Function>& functions, Function crc32,
                                   const std::string& zstd_library, const std::string& zlib_library) {
  std::map<Codec, Codecs::Decompress> callbacks;
  for (const auto& [codec, function] : functions) callbacks[static_cast<Codec>(codec)] = decompressor(function);
  const auto checksum = [callback = Callback(std::move(crc32))](Bytes data, uint32_t before) {
    const WithGil gil;
    return nb::cast<uint32_t>(callback(view_of(data), before));
  };
  return std::make_shared<Codecs>(std::move(callbacks), checksum, zstd_library, zlib_library);
}

Shared<uint64_t> hash_strings(Shared<const Byte> data, Shared<const int64_t> edges) {
  const Strings strings{std::move(data), std::move(edges)};
  std::vector<uint64_t> hashes(strings.size());
  const WithoutGil released;
  for (size_t number = 0; number < hashes.size(); ++number) hashes[number] = fnv1a(strings[number]);
  return share(std::move(hashes));
}

Shared<int64_t> find_ids(const Categories& categories, const Shared<const uint64_t>& hashes, Shared<const Byte> data,
                         Shared<const int64_t> edges) {
  const Strings strings{std::move(data), std::move(edges)};
  require(!strings.size() || strings.size() == hashes.size(), "The strings do not match their hashes.");
  std::vector<int64_t> ids(hashes.size());
  for (size_t at = 0; at < ids.size(); ++at)
    ids[at] = categories.id_of(hashes[at], strings.size() ? strings[at] : Bytes());
  return share(std::move(ids));
}

}  // namespace

void bind_parquet(nb::module_& module) {
  nb::class_<Outline>(module, "Outline", "Where the parts of a footer lie that PyArrow interprets.")
      .def_ro("schema", &Outline::schema)
      .def_ro("arrow_schema", &Outline::arrow_schema);
  nb::class_<Footer>(module, "Footer", "A footer's schema and row groups, as tables of int64.")
      .def_ro("outline", &Footer::outline)
      .def_prop_ro("elements", [](const Footer& self) { return share(self.elements); })
      .def_prop_ro("rows", [](const Footer& self) { return share(self.rows); })
      .def_prop_ro("chunks", [](const Footer& self) { return share(self.chunks); });
  module.def("outline_footer", [](const Shared<const Byte>& footer) { return outline_footer(footer); }, "footer"_a);
  module.def(
      "read_footer", [](const Shared<const Byte>& footer, int64_t data_size) { return read_footer(footer, data_size); },
      "footer"_a, "data_size"_a, ReleasesGil());

  nb::class_<PageHeader>(module, "PageHeader", "Reads the header at the start of some bytes, or raises `Damaged`.")
      .def(nb::new_([](const Shared<const Byte>& data) {
             Cursor cursor(data);
             return read_page_header(cursor);
           }),
           "data"_a)
      .def_ro("length", &PageHeader::length)
      .def_ro("size", &PageHeader::size)
      .def_ro("raw_size", &PageHeader::raw_size)
      .def_ro("values", &PageHeader::values)
      .def_prop_ro("encoding", [](const PageHeader& self) { return static_cast<int>(self.encoding); })
      .def_prop_ro("is_data", &PageHeader::is_data);

  nb::class_<Codecs>(module, "Codecs", "The functions that decompress pages and verify their checksums.")
      .def(nb::new_(&new_codecs), "functions"_a, "crc32"_a, "zstd_library"_a, "zlib_library"_a);

  module.def("hash_strings", hash_strings, "data"_a, "edges"_a, "Return the uint64 FNV-1a hash of each string.");
  nb::class_<Categories>(module, "Categories",
                         "Gives values their ids: 0 if unknown, then the vocabulary, then buckets.")
      .def(nb::new_([](Shared<const uint64_t> hashes, Shared<const Byte> data, Shared<const int64_t> edges,
                       uint64_t buckets) {
             return std::make_shared<Categories>(std::move(hashes), Strings{std::move(data), std::move(edges)},
                                                 buckets);
           }),
           "hashes"_a, "data"_a, "edges"_a, "buckets"_a)
      .def("find", find_ids, "hashes"_a, "data"_a, "edges"_a, "Return the int64 ids. Numbers have no `edges`.");
}

}  // namespace rowfeed::python
