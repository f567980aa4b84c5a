// Makes a batch's Python objects and Arrow's strings straight from the strings in windows, and resizes its images.
#include <nanobind/stl/tuple.h>
#include <nanobind/typing.h>

#include <array>

#include "base/hashes.h"
#include "base/simd.h"
#include "gather/gather.h"
#include "image/resize.h"
#include "python/seam.h"

namespace rowfeed::python {
namespace {

constexpr size_t kStringsAhead = 3;

// One level of a column in some rows: values, lists or structs.
struct Entries {
  enum class Kind { String, Bytes, Integer, Unsigned, Float, Boolean, List, Struct };

  Kind kind;
  // Eight bytes for each: a number, the value for a string, or for a list where its elements start. Structs have none.
  Shared<const uint64_t> data;
  Shared<const bool> valid;  // or empty, if none is null
  nb::object key;            // its name in a struct
  std::vector<Entries> children;
};

nb::object checked(PyObject* made) {
  if (!made) throw nb::python_error();
  return nb::steal(made);
}

void prefetch_text(const Gather& gather, std::span<const uint64_t> references, size_t at, size_t size) {
  if (at >= references.size() || !references[at]) return;
  const Byte* const start = gather.text_start(references[at]);
  for (size_t line = 0; line < size; line += kCacheLine) prefetch(start + line);
}

class ObjectMaker {
 public:
  ObjectMaker(std::shared_ptr<Gather> gather, Entries rows) : gather_(std::move(gather)), rows_(std::move(rows)) {}

  nb::typed<nb::list, nb::any> rows(size_t start, size_t stop) { return list(rows_, start, stop); }

 private:
  nb::list list(const Entries& elements, size_t start, size_t stop) {
    require(start <= stop, "A list ends before it starts.");
    auto made = nb::borrow<nb::list>(checked(PyList_New(static_cast<Py_ssize_t>(stop - start))));
    for (size_t at = start; at < stop; ++at)
      PyList_SET_ITEM(made.ptr(), at - start, make(elements, at).release().ptr());
    return made;
  }

  nb::object make(const Entries& entries, size_t at) {
    using Kind = Entries::Kind;
    require(entries.valid.empty() || at < entries.valid.size(), "There is no such entry.");
    if (!entries.valid.empty() && !entries.valid[at]) return nb::none();
    if (entries.kind == Kind::Struct) {
      nb::object made = checked(PyDict_New());
      for (const Entries& field : entries.children) {
        if (PyDict_SetItem(made.ptr(), field.key.ptr(), make(field, at).ptr())) throw nb::python_error();
      }
      return made;
    }
    require(at + (entries.kind == Kind::List) < entries.data.size(), "There is no such entry.");
    const uint64_t value = entries.data[at];
    switch (entries.kind) {
      case Kind::List:
        return list(entries.children.at(0), value, entries.data[at + 1]);
      case Kind::Integer:
        return checked(PyLong_FromLongLong(static_cast<int64_t>(value)));
      case Kind::Unsigned:
        return checked(PyLong_FromUnsignedLongLong(value));
      case Kind::Float:
        return checked(PyFloat_FromDouble(std::bit_cast<double>(value)));
      case Kind::Boolean:
        return nb::bool_(value != 0);
      default:
        prefetch_text(*gather_, entries.data, at + kStringsAhead, 8 * kCacheLine);
        return value ? text(value, entries.kind == Kind::String) : nb::none();
    }
  }

  nb::object text(uint64_t reference, bool is_string) {
    const Bytes bytes = gather_->text(reference);
    const auto* const data = reinterpret_cast<const char*>(bytes.data());
    if (!is_string) return checked(PyBytes_FromStringAndSize(data, std::ssize(bytes)));
    if (bytes.size() > kLongestLabel) return checked(PyUnicode_DecodeUTF8(data, std::ssize(bytes), nullptr));
    // Labels and roles come from a dictionary, so equal ones lie in one place, and can be one object.
    auto& [known, made] = labels_[reference * kGolden >> 56];
    if (known != reference) made = checked(PyUnicode_DecodeUTF8(data, std::ssize(bytes), nullptr));
    known = reference;
    return made;
  }

  static constexpr size_t kLongestLabel = 32;

  std::shared_ptr<Gather> gather_;
  Entries rows_;
  std::array<std::pair<uint64_t, nb::object>, 256> labels_{};
};

Shared<int64_t> text_edges(const Gather& gather, const Shared<const uint64_t>& references) {
  std::vector<int64_t> edges(references.size() + 1);
  for (size_t at = 0; at < references.size(); ++at) {
    prefetch_text(gather, references, at + 16, 1);
    edges[at + 1] = edges[at] + (references[at] ? std::ssize(gather.text(references[at])) : 0);
  }
  return share(std::move(edges));
}

void join_text(const Gather& gather, const Shared<const uint64_t>& references, const Shared<Byte>& joined) {
  std::span<Byte> rest = joined;
  for (size_t at = 0; at < references.size(); ++at) {
    prefetch_text(gather, references, at + kStringsAhead, 2 * kCacheLine);
    const Bytes text = references[at] ? gather.text(references[at]) : Bytes();
    require(text.size() <= rest.size(), "The strings do not fit.");
    std::ranges::copy(text, rest.data());
    rest = rest.subspan(text.size());
  }
}

using AxisTuple = std::tuple<size_t, size_t, size_t, bool>;

void resize_image(const Shared<const Byte>& pixels, size_t width, size_t reduction, const AxisTuple& x,
                  const AxisTuple& y, bool transposes, const Shared<Byte>& planes) {
  const auto axis = [](auto... values) { return Axis{values...}; };
  resize({pixels, width, reduction}, std::apply(axis, x), std::apply(axis, y), transposes, planes);
}

}  // namespace

void bind_objects(nb::module_& module) {
  using Kind = Entries::Kind;
  nb::enum_<Kind>(module, "ObjectKind")
      .value("STRING", Kind::String)
      .value("BYTES", Kind::Bytes)
      .value("INTEGER", Kind::Integer)
      .value("UNSIGNED", Kind::Unsigned)
      .value("FLOAT", Kind::Float)
      .value("BOOLEAN", Kind::Boolean)
      .value("LIST", Kind::List)
      .value("STRUCT", Kind::Struct);
  nb::class_<Entries>(module, "Entries", "One level of a column in some rows: values, lists or structs.")
      .def(nb::init<Kind, Shared<const uint64_t>, Shared<const bool>, nb::str, std::vector<Entries>>(), "kind"_a,
           "data"_a, "valid"_a, "key"_a, "children"_a);
  nb::class_<ObjectMaker>(module, "ObjectMaker", "Makes the Python objects of gathered rows.")
      .def(nb::init<std::shared_ptr<Gather>, Entries>(), "gather"_a, "rows"_a)
      .def("rows", &ObjectMaker::rows, "start"_a, "stop"_a);
  module.def("text_edges", text_edges, "gather"_a, "references"_a, ReleasesGil(),
             "Return where each string would start if all were joined, and where the last would end, as int64.");
  module.def("join_text", join_text, "gather"_a, "references"_a, "joined"_a, ReleasesGil(),
             "Copy the strings back to back.");
  module.def(
      "read_text",
      [](const Gather& gather, uint64_t reference) {
        return Shared<const Byte>(gather.text(reference), gather.shared_from_this());
      },
      "gather"_a, "reference"_a, "Return a view of one string, which is good while its window is held.");
  module.def(
      "resize", resize_image, "pixels"_a, "width"_a, "reduction"_a, "x"_a, "y"_a, "transposes"_a, "planes"_a,
      ReleasesGil(),
      "Resize a box of RGBX pixels into three planes. An axis is a start, a stop, a size and whether to reverse it.");
}

}  // namespace rowfeed::python
