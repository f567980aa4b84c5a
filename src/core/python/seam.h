// How buffers, callbacks and the GIL cross between Python and the core. Only this folder knows Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "base/bytes.h"
#include "base/errors.h"

namespace nb = nanobind;

namespace rowfeed::python {

using namespace nb::literals;

// Python ends a daemon thread that wants the GIL while the interpreter exits, by unwinding its stack. That would abort
// the process at the first destructor. So all of these stop such a thread for good instead, as Python 3.14 does.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* state_;
};

class WithGil {
 public:
  WithGil();
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

using ReleasesGil = nb::call_guard<WithoutGil>;

using Function = nb::typed<nb::callable, nb::ellipsis, nb::object>;

// A Python function that any thread may copy and drop. Calling it needs the GIL.
class Callback {
 public:
  explicit Callback(Function function);

  // Throws Interrupt for Ctrl-C and the like.
  template <class... Arguments>
  nb::object operator()(Arguments&&... arguments) const {
    return call(nb::make_tuple(std::forward<Arguments>(arguments)...));
  }

 private:
  nb::object call(const nb::tuple& arguments) const;

  std::shared_ptr<PyObject> function_;
};

// Returns the contiguous memory of an object with the buffer protocol, and the size of its items.
std::optional<std::pair<Shared<Byte>, size_t>> borrow(nb::handle object, bool is_written) noexcept;
// Returns a memoryview that keeps the bytes alive.
nb::object lend(Shared<Byte> bytes);

template <class T>
Shared<T> share(std::vector<T> values) {
  const auto kept = std::make_shared<std::vector<T>>(std::move(values));
  return {*kept, kept};
}

void bind_runtime(nb::module_& module);
void bind_order(nb::module_& module);
void bind_parquet(nb::module_& module);
void bind_fill(nb::module_& module);
void bind_gather(nb::module_& module);
void bind_objects(nb::module_& module);
void bind_requests(nb::module_& module);

}  // namespace rowfeed::python

// Python gives any contiguous buffer whose items have the right size, and gets a memoryview of bytes.
template <class T>
struct nb::detail::type_caster<rowfeed::Shared<T>> {
  NB_TYPE_CASTER(rowfeed::Shared<T>, io_name("rowfeed._arrays.Contiguous", "memoryview"))

  bool from_python(handle object, uint32_t, cleanup_list*) noexcept {
    const auto borrowed = rowfeed::python::borrow(object, !std::is_const_v<T>);
    if (!borrowed) return false;
    const auto& [bytes, item_size] = *borrowed;
    // A struct of int64 may come as a row of a matrix.
    const bool has_right_items = sizeof(T) == 1 || item_size == sizeof(T) || (std::is_class_v<T> && item_size == 8);
    const bool is_aligned = reinterpret_cast<uintptr_t>(bytes.data()) % alignof(T) == 0;
    if (!bytes.empty() && (!has_right_items || !is_aligned || bytes.size() % sizeof(T))) return false;
    value = {{reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)}, bytes.owner};
    return true;
  }

  static handle from_cpp(const rowfeed::Shared<T>& values, rv_policy, cleanup_list*) noexcept {
    auto* const data = reinterpret_cast<rowfeed::Byte*>(const_cast<std::remove_const_t<T>*>(values.data()));
    return rowfeed::python::lend({{data, values.size_bytes()}, values.owner}).release();
  }
};
