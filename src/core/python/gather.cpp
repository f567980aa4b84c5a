// Programs, and the gather.
#include "gather/gather.h"

#include <nanobind/stl/variant.h>

#include "python/seam.h"

namespace rowfeed::python {
namespace {

using OptionalBuffer = std::optional<size_t>;

// Python needs to know nothing of a copy but how to make one.
struct AnyCopy {
  Copy copy;
};

void bind_layouts(nb::module_& module) {
  nb::class_<Layout>(module, "Layout", "How many entries each row of a buffer has.")
      .def(nb::init<bool, size_t, size_t, size_t, size_t, bool, bool>(), "is_padded"_a, "length"_a, "multiple_of"_a,
           "max_length"_a, "least"_a, "pads_left"_a, "keeps_last"_a);
  nb::class_<Buffer>(module, "Buffer", "One array of the batches.")
      .def(nb::new_([](Type type, size_t width, const Shared<const Byte>& blank, std::optional<Layout> layout,
                       OptionalBuffer laid_out_as, OptionalBuffer rows_from) {
             return Buffer{type, width, {blank.begin(), blank.end()}, layout, laid_out_as, rows_from};
           }),
           "type"_a, "width"_a, "blank"_a, "layout"_a.none(), "laid_out_as"_a.none(), "rows_from"_a.none());
  nb::class_<Field>(module, "Field", "Where a window holds a column.")
      .def(nb::init<size_t, size_t, size_t, size_t, Type, bool, bool, bool>(), "number"_a, "block"_a, "place"_a,
           "fields"_a, "type"_a, "is_list"_a, "is_text"_a, "has_marks"_a);
  nb::class_<Missing>(module, "Missing", "What becomes of a value that is absent.")
      .def(nb::new_([](int64_t fill, bool is_refused, bool includes_nan) {
             return Missing{static_cast<uint64_t>(fill), is_refused, includes_nan};
           }),
           "fill"_a, "is_refused"_a, "includes_nan"_a);
  nb::class_<Member>(module, "Member", "A scalar, or a list of one length, in a row of a matrix.")
      .def(nb::init<Field, size_t, Missing>(), "field"_a, "count"_a, "missing"_a);
}

void bind_copies(nb::module_& module) {
  nb::enum_<PackedCopy::Shows>(module, "Shows")
      .value("INPUT_IDS", PackedCopy::Shows::InputIds)
      .value("LABELS", PackedCopy::Shows::Labels)
      .value("POSITION_IDS", PackedCopy::Shows::PositionIds)
      .value("ROW_NUMBER", PackedCopy::Shows::RowNumber);
  nb::enum_<Expansion::Of>(module, "RowsOf")
      .value("RANGES", Expansion::Of::Ranges)
      .value("NEIGHBOURS", Expansion::Of::Neighbours)
      .value("ELEMENTS", Expansion::Of::Elements);

  nb::class_<AnyCopy>(module, "Copy", "One part of a program.");
  nb::class_<Program>(module, "Program", "Copies that run on the same rows.")
      .def(nb::new_([](const std::vector<AnyCopy>& given) {
             std::vector<Copy> copies;
             for (const AnyCopy& each : given) copies.push_back(each.copy);
             return Program(std::move(copies));
           }),
           "copies"_a);
  module.def(
      "copy_matrix",
      [](size_t buffer, OptionalBuffer mask, std::vector<Member> members, std::vector<double> means,
         std::vector<double> deviations) {
        return AnyCopy{MatrixCopy{buffer, mask, std::move(members), std::move(means), std::move(deviations), {}}};
      },
      "buffer"_a, "mask"_a.none(), "members"_a, "means"_a, "deviations"_a);
  module.def(
      "copy_list",
      [](size_t buffer, OptionalBuffer mask, Field field, Missing missing, bool has_levels) {
        return AnyCopy{ListCopy{buffer, mask, field, missing, has_levels}};
      },
      "buffer"_a, "mask"_a.none(), "field"_a, "missing"_a, "has_levels"_a);
  module.def(
      "copy_list_presence", [](size_t buffer, Field field) { return AnyCopy{ListPresence{buffer, field}}; }, "buffer"_a,
      "field"_a);
  module.def(
      "copy_packed",
      [](Field tokens, std::optional<Field> labels, std::vector<Field> loss_masks, size_t seq_len, bool shifts,
         std::vector<std::pair<PackedCopy::Shows, size_t>> buffers) {
        return AnyCopy{PackedCopy{tokens, labels, std::move(loss_masks), seq_len, shifts, std::move(buffers)}};
      },
      "tokens"_a, "labels"_a.none(), "loss_masks"_a, "seq_len"_a, "shifts"_a, "buffers"_a);
  module.def(
      "copy_expanded",
      [](size_t buffer, Expansion::Of of, Program program, std::vector<int64_t> offsets, size_t runs) {
        return AnyCopy{Expansion{buffer, of, std::move(program), std::move(offsets), runs}};
      },
      "buffer"_a, "of"_a, "program"_a, "offsets"_a, "runs"_a);
  nb::class_<Recipe>(module, "Recipe", "The buffers that all sources share, and each source's program.")
      .def(nb::init<std::vector<Buffer>, std::vector<Program>>(), "buffers"_a, "programs"_a);
}

std::shared_ptr<Window> new_window(Shared<const Byte> memory, std::vector<size_t> blocks, size_t rows,
                                   std::optional<Shared<const int64_t>> edges,
                                   std::optional<Shared<const SlotRange>> ranges,
                                   std::optional<Shared<const int64_t>> numbers,
                                   std::vector<Shared<const int64_t>> run_edges) {
  using Numbers = Shared<const int64_t>;
  auto window = std::make_shared<Window>(Window{std::move(memory),
                                                std::move(blocks),
                                                rows,
                                                edges.value_or(Numbers()),
                                                ranges.value_or(Shared<const SlotRange>()),
                                                numbers.value_or(Numbers()),
                                                std::move(run_edges),
                                                {}});
  const auto reach = [](const Numbers& all, size_t last) {
    return !all.empty() && !all.front() && static_cast<size_t>(all.back()) == last && std::ranges::is_sorted(all);
  };
  require(window->memory.size() >> kTextOffsetBits == 0, "A window is limited to 8 TiB.");
  require(!edges || (reach(*edges, window->ranges.size()) && std::ranges::adjacent_find(*edges) == edges->end()),
          "Each sample needs a range.");
  require(!numbers || numbers->size() == window->samples(), "Each sample needs a number.");
  for (const SlotRange& range : window->ranges) {
    require(range.first >= 0 && range.count >= 0 && static_cast<size_t>(range.first + range.count) <= rows,
            "A range lies outside its window.");
  }
  for (const Numbers& each : window->run_edges) require(reach(each, rows), "Runs must cover their window.");
  // They are not counted against any budget, so a large store goes without.
  if (!window->run_edges.empty() && rows * window->blocks.size() <= size_t{1} << 27) {
    for (size_t block = 0; block < window->blocks.size(); block += 2) window->even_lists.emplace_back(rows);
  }
  return window;
}

using Order = std::variant<Permutation, Shared<const int32_t>>;

std::shared_ptr<Gather> new_gather(std::shared_ptr<Recipe> recipe,
                                   const std::vector<std::vector<std::pair<std::shared_ptr<Window>, Order>>>& by_source,
                                   std::vector<size_t> bounds, std::optional<Shared<const int64_t>> targets,
                                   std::shared_ptr<BufferPool> pool, size_t most_bytes,
                                   std::vector<Shared<Byte>> into) {
  std::vector<Segment> segments;
  for (size_t source = 0; source < by_source.size(); ++source) {
    for (const auto& each : by_source[source]) {
      std::visit([&](const auto& order) { segments.push_back({source, each.first, order}); }, each.second);
    }
  }
  Gather::Steps steps{std::move(bounds), targets.value_or(Shared<const int64_t>())};
  return std::make_shared<Gather>(std::move(recipe), std::move(segments), std::move(steps), std::move(pool), most_bytes,
                                  std::move(into));
}

auto take_buffers(Gather& gather) {
  std::vector<std::pair<Shared<Byte>, std::optional<Shared<int64_t>>>> buffers;
  for (Output& output : gather.take_outputs()) {
    buffers.emplace_back(std::move(output.bytes), output.starts.empty() ? std::nullopt : std::optional(output.starts));
  }
  return buffers;
}

}  // namespace

void bind_gather(nb::module_& module) {
  bind_layouts(module);
  bind_copies(module);
  nb::class_<Window>(module, "Window", "Decoded rows, as a gather reads them.")
      .def(nb::new_(&new_window), "memory"_a, "blocks"_a, "rows"_a, "sample_edges"_a = nb::none(),
           "ranges"_a = nb::none(), "sample_numbers"_a = nb::none(), "run_edges"_a = nb::tuple());

  nb::enum_<Fault::Kind>(module, "FaultKind")
      .value("CHANGED_VALUE", Fault::Kind::ChangedValue)
      .value("NULL", Fault::Kind::Null)
      .value("WRONG_LENGTH", Fault::Kind::WrongLength)
      .value("BAD_TOKENS", Fault::Kind::BadTokens);
  nb::class_<Fault>(module, "Fault", "A row that cannot become part of a batch.")
      .def_ro("kind", &Fault::kind)
      .def_ro("segment", &Fault::segment)
      .def_ro("slot", &Fault::slot)
      .def_ro("field", &Fault::field)
      .def_ro("buffer", &Fault::buffer)
      .def_ro("type", &Fault::type)
      .def_ro("length", &Fault::length)
      .def_ro("expected", &Fault::expected)
      .def_prop_ro("value", [](const Fault& self) { return nb::bytes(&self.bits, width_of(self.type)); });

  nb::class_<Gather, Work>(module, "Gather",
                           "Gathers each source's segments of windows into the batches of some steps.")
      .def(nb::new_(&new_gather), "recipe"_a, "segments"_a, "bounds"_a, "targets"_a.none(), "pool"_a, "most_bytes"_a,
           "into"_a)
      .def_prop_ro("is_oversized", &Gather::is_oversized)
      .def_prop_ro("fault", [](const Gather& self) { return self.fault(); })
      .def_prop_ro("size", &Gather::size)
      .def("take_buffers", take_buffers, "Hand over each buffer's bytes, and any int64 starts of its rows.")
      .def(
          "add_text", [](Gather& self, const Shared<const Byte>& text) { return self.add_text(text); }, "text"_a,
          "Return the value that stands for a string which no window holds.");
}

}  // namespace rowfeed::python
