// Tables, and the filling of windows.
#include "window/fill.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>

#include "python/seam.h"

namespace rowfeed::python {
namespace {

// A file that Python reads, such as a remote one.
class PythonFile : public File {
 public:
  explicit PythonFile(Function read_into) : read_into_(std::move(read_into)) {}

  void read(std::span<Byte> target, size_t offset) override {
    const WithGil gil;
    try {
      if (nb::cast<size_t>(read_into_(lend({target, nullptr}), offset)) < target.size())
        throw Unreadable("the file has shrunk");
    } catch (const nb::python_error& error) {
      if (error.matches(PyExc_MemoryError)) throw;
      throw Unreadable(nb::bytes(nb::str(error.value()).attr("encode")("utf-8", "replace")).c_str());
    }
  }

 private:
  Callback read_into_;
};

using RangeFields = std::tuple<size_t, int64_t, int64_t, size_t, std::optional<Shared<const Run>>>;
using HeldFields = std::map<size_t, std::vector<std::pair<size_t, Shared<const Byte>>>>;

Leaf new_leaf(std::optional<Type> stored, std::optional<Type> type, std::tuple<Byte, Byte, Byte, Byte> levels,
              Marks marks, std::vector<Byte> level_map, int64_t null_bits, bool nulls_allowed,
              std::vector<size_t> inner_shape, std::optional<std::shared_ptr<Categories>> categories,
              bool only_lengths) {
  const auto [max_level, list_level, element_level, depth] = levels;
  require(max_level < 128 && depth <= max_level && (marks != Marks::Levels || level_map.size() > max_level),
          "The leaf's levels are out of range.");
  require(std::ranges::count(inner_shape, 0) == 0 && (inner_shape.empty() || inner_shape.size() + 1 == depth),
          "The inner shape does not fit the leaf.");
  require(categories ? type == Type::Int32 || type == Type::Int64 : stored.has_value() == type.has_value(),
          "The window's type does not fit the leaf.");
  return {stored,
          type,
          max_level,
          list_level,
          element_level,
          depth,
          marks,
          std::move(level_map),
          static_cast<uint64_t>(null_bits),
          nulls_allowed,
          std::move(inner_shape),
          categories.value_or(nullptr),
          only_lengths};
}

std::shared_ptr<Table> new_table(std::vector<Block> blocks, std::vector<std::vector<std::optional<Leaf>>> leaves,
                                 Shared<const Chunk> chunks, Shared<const bool> is_direct,
                                 Shared<const int64_t> group_schemas, Shared<const int64_t> group_edges, bool is_flat,
                                 bool is_seekable, std::shared_ptr<Codecs> codecs, const HeldFields& held) {
  const auto table = std::make_shared<Table>(Table{std::move(blocks),
                                                   std::move(leaves),
                                                   std::move(chunks),
                                                   std::move(is_direct),
                                                   std::move(group_schemas),
                                                   std::move(group_edges),
                                                   is_flat,
                                                   is_seekable,
                                                   std::move(codecs),
                                                   {}});
  const size_t groups = table->group_schemas.size(), fields = table->fields();
  require(table->chunks.size() == groups * fields && table->is_direct.size() == groups * fields &&
              table->group_edges.size() == groups + 1,
          "The table's arrays do not match.");
  require(!is_seekable || std::ranges::count(table->is_direct, true) == 0, "Pages must be read in their order.");
  for (const int64_t schema : table->group_schemas) {
    require(table->leaves.at(static_cast<size_t>(schema)).size() == fields, "A schema lacks leaves.");
  }
  for (const auto& [field, parts] : held) {
    require(!parts.empty() && !parts.front().first, "The values in memory must start with the first row.");
    for (const auto& [first, values] : parts) table->held[field].push_back({first, values});
  }
  return table;
}

std::shared_ptr<Fill> new_fill(std::shared_ptr<Bookmarks> bookmarks, std::shared_ptr<Decoders> decoders,
                               std::shared_ptr<Arena> arena, std::vector<size_t> blocks,
                               const std::vector<RangeFields>& given, const std::vector<size_t>& range_files,
                               std::vector<std::shared_ptr<File>> files, Function fallback) {
  std::vector<RowRange> ranges;
  for (const auto& [group, start, stop, slot, picks] : given) {
    ranges.push_back({group, range_files.at(ranges.size()), slot, {start, stop}, picks.value_or(Shared<const Run>())});
  }
  const auto leave = [callback = Callback(std::move(fallback))](size_t range, size_t field, Problem problem,
                                                                const std::string& message) -> std::optional<Scalars> {
    const WithGil gil;
    const nb::object result = callback(range, field, problem, message);
    if (result.is_none()) return std::nullopt;
    return Scalars{nb::cast<Shared<const Byte>>(result[0]), nb::cast<Shared<const Byte>>(result[1])};
  };
  return std::make_shared<Fill>(std::move(bookmarks), std::move(decoders),
                                Fill::Destination{std::move(arena), std::move(blocks)}, std::move(ranges),
                                std::move(files), leave);
}

Shared<Run> runs_of(const Shared<const int64_t>& rows) {
  const auto starts_run = [&](size_t at) { return at == 0 || rows[at] != rows[at - 1] + 1; };
  size_t count = 0;
  for (size_t at = 0; at < rows.size(); ++at) count += starts_run(at);
  // A window counts these bytes, and each thread's heap would keep them after it.
  const auto memory = std::make_shared<Memory>(count * sizeof(Run));
  const std::span runs(reinterpret_cast<Run*>(memory->data()), count);
  for (size_t at = 0, found = 0; at < rows.size(); ++at) {
    if (starts_run(at)) runs[found++].start = rows[at];
    runs[found - 1].stop = rows[at] + 1;
  }
  return {runs, memory};
}

std::optional<std::pair<size_t, size_t>> page_before(Bookmarks& bookmarks, size_t group, size_t field, size_t row) {
  const Bookmark* const bookmark = bookmarks.find(group, field);
  const auto* const page = bookmark ? bookmark->page_before(row) : nullptr;
  return page ? std::optional(std::pair(page->position, page->rows)) : std::nullopt;
}

}  // namespace

void bind_fill(nb::module_& module) {
  module.attr("DEFINITION_BITS") = kDefinitionBits;
  module.attr("HEADER_GUESS") = ChunkBytes::kHeaderGuess;
  module.attr("NULL_LENGTH") = Span::kNull;
  module.attr("SPAN_BYTES") = sizeof(Span);
  module.def("runs_of", runs_of, "rows"_a, ReleasesGil(),
             "Return the int64 start and stop of each run of consecutive rows.");

  nb::enum_<Marks>(module, "Marks", nb::is_arithmetic())
      .value("NONE", Marks::None)
      .value("PRESENCE", Marks::Presence)
      .value("LEVELS", Marks::Levels);
  nb::enum_<Problem>(module, "Problem")
      .value("NOT_DIRECT", Problem::NotDirect)
      .value("UNSUPPORTED", Problem::Unsupported)
      .value("DAMAGED", Problem::Damaged)
      .value("UNREADABLE", Problem::Unreadable)
      .value("UNEXPECTED_NULL", Problem::UnexpectedNull);

  nb::class_<Leaf>(module, "Leaf", "How a leaf column is stored, and the form in which a window holds it.")
      .def(nb::new_(&new_leaf), "stored"_a.none(), "type"_a.none(), "levels"_a, "marks"_a, "level_map"_a, "null_bits"_a,
           "nulls_allowed"_a, "inner_shape"_a, "categories"_a.none(), "only_lengths"_a);
  nb::class_<Block>(module, "Block", "Fields that are decoded together.")
      .def(nb::init<size_t, size_t, size_t, bool, bool>(), "first_field"_a, "fields"_a, "width"_a, "is_list"_a,
           "has_marks"_a);
  nb::class_<Table>(module, "Table", "What the decoder knows of the fields that a loader reads from one table.")
      .def(nb::new_(&new_table), "blocks"_a, "leaves"_a, "chunks"_a, "is_direct"_a, "group_schemas"_a, "group_edges"_a,
           "is_flat"_a, "is_seekable"_a, "codecs"_a, "held"_a);

  nb::class_<Bookmarks>(module, "Bookmarks", "One lane's places in the row groups that it reads in slices.")
      .def(nb::init<std::shared_ptr<Table>, size_t>(), "table"_a, "cache_bytes"_a)
      .def("page_before", page_before, "group"_a, "field"_a, "row"_a,
           "Return the position and the first row of the last known page that does not start after a row.")
      .def(
          "has_dictionary",
          [](Bookmarks& self, size_t group, size_t field) {
            const Bookmark* const bookmark = self.find(group, field);
            return bookmark && !bookmark->dictionary.empty();
          },
          "group"_a, "field"_a)
      .def_prop_ro("held", &Bookmarks::held);
  nb::class_<Decoders>(module, "Decoders", "Lends each running task its buffers, and counts their memory.")
      .def(nb::init<size_t>(), "most_kept"_a)
      .def("take_held", &Decoders::take_held)
      .def("close", &Decoders::close);

  nb::class_<File>(module, "File");
  module.def(
      "local_file",
      [](const nb::bytes& path, int64_t size, int64_t modified_ns) -> std::shared_ptr<File> {
        return std::make_shared<LocalFile>(std::string(path.c_str(), path.size()), size, modified_ns);
      },
      "path"_a, "size"_a, "modified_ns"_a);
  module.def(
      "python_file",
      [](Function read_into) -> std::shared_ptr<File> { return std::make_shared<PythonFile>(std::move(read_into)); },
      "read_into"_a);

  nb::class_<Fill, Work>(module, "Fill", "Fills a window with ranges of rows, and leaves to `fallback` what it cannot.")
      .def(nb::new_(&new_fill), "bookmarks"_a, "decoders"_a, "arena"_a, "blocks"_a, "ranges"_a, "range_files"_a,
           "files"_a, "fallback"_a)
      .def("decode_now", &Fill::decode_now, "range"_a, "block"_a, ReleasesGil())
      .def_prop_ro("bytes_read", &Fill::bytes_read)
      .def_prop_ro("largest_page", [](const Fill& self) {
        const auto [size, group, field] = self.largest_page();
        return std::tuple(size, group, field);
      });
}

}  // namespace rowfeed::python
