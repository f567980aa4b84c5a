// Writes rows that come as Python dicts into a window.
//
// It takes only values whose meaning is plain. At any other it leaves the whole field to Python, which converts it
// through Arrow or says what is wrong with it.
#include "gather/program.h"
#include "parquet/sink.h"
#include "python/seam.h"

namespace rowfeed::python {
namespace {

using Tuple = nb::typed<nb::tuple, nb::object, nb::ellipsis>;

struct Input {
  std::vector<nb::str> path;
  Field field;
  std::optional<Type> type;  // of the column's values; none for strings and bytes
  bool is_bytes;
  int64_t null_bits;
  std::optional<std::shared_ptr<Categories>> categories;
  bool is_strict;  // ids start at 0, and a null or unknown value has none
};

// NumPy's and torch's scalars and arrays become Python's numbers and lists.
nb::object plain(nb::handle value) {
  PyObject* const object = value.ptr();
  const bool is_plain = value.is_none() || PyFloat_Check(object) || PyLong_Check(object) || PyUnicode_Check(object) ||
                        PyBytes_Check(object) || PyList_Check(object) || PyTuple_Check(object);
  return is_plain || !nb::hasattr(value, "tolist") ? nb::borrow(value) : value.attr("tolist")();
}

// Each of its functions returns whether it has taken the value.
class FieldWriter {
 public:
  FieldWriter(const Input& input, Heap& heap) : input_(input), field_(input.field), heap_(heap) {}

  bool write_row(nb::handle row, Byte* target, Byte* mark) const {
    nb::object value = nb::borrow(row);
    for (const nb::str& name : input_.path) {
      if (value.is_none() && !row.is_none()) break;
      value = nb::borrow(PyDict_Check(value.ptr()) ? PyDict_GetItem(value.ptr(), name.ptr()) : nullptr);
      if (!value.is_valid()) return false;
    }
    return field_.is_list ? write_list(plain(value), target) : write_value(plain(value), target, mark);
  }

 private:
  bool write_list(nb::handle list, Byte* target) const {
    Span span{0, Span::kNull, Span::kNull};
    if (!list.is_none()) {
      if (!PyList_Check(list.ptr()) && !PyTuple_Check(list.ptr())) return false;
      // Another thread could change a list while an element's `tolist` runs.
      const nb::tuple elements(list);
      const size_t width = width_of(field_.type), count = elements.size();
      const size_t values = heap_.take(count * (width + 1)), marks = values + count * width;
      for (size_t at = 0; at < count; ++at) {
        if (!write_value(plain(elements[at]), heap_.at(values + at * width), heap_.at(marks + at))) return false;
      }
      span = {static_cast<int64_t>(values), static_cast<int64_t>(count),
              field_.has_marks ? static_cast<int64_t>(marks) : Span::kNull};
    }
    store(target, span);
    return true;
  }

  bool write_value(nb::handle value, Byte* target, Byte* mark) const {
    if (field_.has_marks) *mark = input_.categories || !value.is_none();
    if (!value.is_none()) return input_.type ? write_number(value, target) : write_text(value, target);
    if (input_.categories) return write_id(0, target);
    std::memcpy(target, &input_.null_bits, width_of(field_.type));
    return true;
  }

  bool write_text(nb::handle value, Byte* target) const {
    char* data = nullptr;
    Py_ssize_t size = 0;
    if (input_.is_bytes) {
      PyBytes_AsStringAndSize(value.ptr(), &data, &size);
    } else {
      data = const_cast<char*>(PyUnicode_AsUTF8AndSize(value.ptr(), &size));
    }
    if (!data || size > INT32_MAX) {
      PyErr_Clear();
      return false;
    }
    const Bytes text(reinterpret_cast<const Byte*>(data), static_cast<size_t>(size));
    if (input_.categories) return write_id(input_.categories.value()->id_of(mix(fnv1a(text)), text), target);
    store(target, heap_.keep(text));
    return true;
  }

  bool write_number(nb::handle value, Byte* target) const {
    const Type type = *input_.type;
    Byte stored[8], whole[8];  // as a file would hold it, and as it is hashed
    if (PyBool_Check(value.ptr()) != (type == Type::Bool)) return false;
    if (PyFloat_Check(value.ptr())) {
      if (!convert(Type::Float64, PyFloat_AS_DOUBLE(value.ptr()), type, stored)) return false;
    } else {
      if (!PyLong_Check(value.ptr())) return false;
      int overflow = 0;
      const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
      const bool fits = is_float(type) ? convert(Type::Float64, static_cast<double>(number), type, stored)
                                       : convert(Type::Int64, number, type, stored);
      if (overflow || !fits) return false;
    }
    if (!input_.categories) return cast(type, field_.type, stored, target, 1);
    return cast(type, Type::Int64, stored, whole, 1) &&
           write_id(input_.categories.value()->id_of(mix(load<uint64_t>(whole))), target);
  }

  bool write_id(int64_t id, Byte* target) const {
    if (!input_.is_strict) return convert(Type::Int64, id, field_.type, target);
    return id && convert(Type::Int64, id - 1, field_.type, target);
  }

  template <class Number>
  static bool convert(Type from, Number number, Type to, Byte* target) {
    return cast(from, to, reinterpret_cast<const Byte*>(&number), target, 1);
  }

  const Input& input_;
  const Field& field_;
  Heap& heap_;
};

struct DictWriter {
  std::vector<Input> inputs;

  std::vector<size_t> write(const Tuple& rows, Arena& arena, const std::vector<size_t>& blocks) const {
    std::vector<size_t> left;
    Heap heap(arena);
    for (const Input& input : inputs) {
      const Field& field = input.field;
      const size_t stride = field.is_list ? sizeof(Span) : field.stride();
      const size_t values = blocks.at(field.block), marks = blocks.at(field.block + 1);
      const size_t end = std::max(values + rows.size() * stride, marks + rows.size() * field.fields);
      require(end <= Arena::kHeader + arena.capacity(), "A block lies outside its arena.");
      const FieldWriter writer(input, heap);
      for (size_t row = 0; row < rows.size(); ++row) {
        Byte* const target = heap.at(values + row * stride + field.place * width_of(field.type));
        if (!writer.write_row(rows[row], target, heap.at(marks + row * field.fields + field.place))) {
          left.push_back(field.number);
          break;
        }
      }
    }
    finish_streaming();
    return left;
  }
};

}  // namespace

void bind_requests(nb::module_& module) {
  nb::class_<Input>(module, "Input", "Where a field's value lies in a dict, and the form in which a window holds it.")
      .def(nb::init<std::vector<nb::str>, Field, std::optional<Type>, bool, int64_t,
                    std::optional<std::shared_ptr<Categories>>, bool>(),
           "path"_a, "field"_a, "type"_a.none(), "is_bytes"_a, "null_bits"_a, "categories"_a.none(), "is_strict"_a);
  nb::class_<DictWriter>(module, "DictWriter", "Writes rows that come as dicts into a window.")
      .def(nb::init<std::vector<Input>>(), "inputs"_a)
      .def("write", &DictWriter::write, "rows"_a, "arena"_a, "blocks"_a,
           "Fill the blocks at these offsets, and return the numbers of the fields that it has left.");
}

}  // namespace rowfeed::python
