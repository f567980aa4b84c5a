#include "python/seam.h"

#include <unistd.h>

#include "base/numbers.h"

namespace rowfeed::python {
namespace {

// Only the end of the thread unwinds through Python's C functions.
template <class Call>
auto or_stop_for_good(Call&& call) {
  try {
    return call();
  } catch (...) {
    while (true) pause();
  }
}

// What a lent memoryview keeps alive.
struct Loan {
  Shared<Byte> bytes;
};

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  alignas(kCacheLine) static Byte nothing;
  const Shared<Byte>& bytes = nb::inst_ptr<Loan>(self)->bytes;
  return PyBuffer_FillInfo(view, self, bytes.empty() ? &nothing : bytes.data(), std::ssize(bytes), false, flags);
}

void translate(const std::exception_ptr& error, void*) {
  try {
    std::rethrow_exception(error);
  } catch (const OutOfMemory& refused) {
    PyErr_Format(PyExc_MemoryError, "The system refuses a buffer of %zu MiB. Use smaller batches.", refused.size >> 20);
  } catch (const Interrupt& interrupt) {
    try {
      std::rethrow_exception(interrupt.cause);
    } catch (nb::python_error& cause) {
      cause.restore();
    }
  }
}

}  // namespace

WithoutGil::~WithoutGil() {
  or_stop_for_good([&] { PyEval_RestoreThread(state_); });
}

WithGil::WithGil() {
  // A daemon thread's native work may outlast the interpreter, and asking for the GIL would then crash.
  while (!Py_IsInitialized() && !PyGILState_GetThisThreadState()) pause();
  state_ = or_stop_for_good([] { return PyGILState_Ensure(); });
}

Callback::Callback(Function function)
    : function_(function.release().ptr(), [](PyObject* object) {
        const WithGil gil;
        or_stop_for_good([&] { Py_DECREF(object); });
      }) {}

nb::object Callback::call(const nb::tuple& arguments) const {
  if (PyObject* result = or_stop_for_good([&] { return PyObject_CallObject(function_.get(), arguments.ptr()); })) {
    return nb::steal(result);
  }
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw Interrupt{std::make_exception_ptr(nb::python_error())};
  throw nb::python_error();
}

std::optional<std::pair<Shared<Byte>, size_t>> borrow(nb::handle object, bool is_written) noexcept {
  struct View : Py_buffer {
    View() : Py_buffer{} {}
    ~View() {
      const WithGil gil;
      or_stop_for_good([&] { PyBuffer_Release(this); });
    }
  };
  const auto view = std::make_shared<View>();
  if (PyObject_GetBuffer(object.ptr(), view.get(), PyBUF_C_CONTIGUOUS | (is_written ? PyBUF_WRITABLE : 0))) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::span bytes(static_cast<Byte*>(view->buf), static_cast<size_t>(view->len));
  return {{{bytes, view}, static_cast<size_t>(view->itemsize)}};
}

nb::object lend(Shared<Byte> bytes) {
  return nb::steal(PyMemoryView_FromObject(nb::cast(Loan{std::move(bytes)}).ptr()));
}

}  // namespace rowfeed::python

NB_MODULE(_core, module) {
  using namespace rowfeed;
  using namespace rowfeed::python;
  module.doc() =
      "The compiled core: it reads footers, fills windows from row ranges, and gathers batches from windows.";
  nb::register_exception_translator(translate);
  nb::exception<Damaged>(module, "Damaged");
  nb::exception<Full>(module, "Full");
  // Daemon threads hold objects beyond the end of the interpreter.
  nb::set_leak_warnings(false);
  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}};
  nb::class_<Loan>(module, "_Loan", nb::type_slots(slots));
  nb::enum_<Type>(module, "Type")
      .value("bool", Type::Bool)
      .value("int8", Type::Int8)
      .value("int16", Type::Int16)
      .value("int32", Type::Int32)
      .value("int64", Type::Int64)
      .value("uint8", Type::UInt8)
      .value("uint16", Type::UInt16)
      .value("uint32", Type::UInt32)
      .value("uint64", Type::UInt64)
      .value("float16", Type::Float16)
      .value("bfloat16", Type::BFloat16)
      .value("float32", Type::Float32)
      .value("float64", Type::Float64);
  bind_runtime(module);
  bind_order(module);
  bind_parquet(module);
  bind_fill(module);
  bind_gather(module);
  bind_objects(module);
  bind_requests(module);
}
