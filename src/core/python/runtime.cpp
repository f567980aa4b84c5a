// Memory and the pool.
#include "base/buffer_pool.h"
#include "base/pool.h"
#include "base/strings.h"
#include "parquet/sink.h"
#include "python/seam.h"

namespace rowfeed::python {
namespace {

std::shared_ptr<BufferPool> new_buffer_pool(size_t idle_limit, std::optional<Function> allocate) {
  if (!allocate) return std::make_shared<BufferPool>(idle_limit, nullptr);
  return std::make_shared<BufferPool>(idle_limit, [callback = Callback(*allocate)](size_t size) {
    const WithGil gil;
    return nb::cast<Shared<Byte>>(callback(size));
  });
}

Shared<TextOffset> keep_strings(Arena& arena, Shared<const Byte> data, Shared<const int64_t> edges) {
  const Strings strings{std::move(data), std::move(edges)};
  std::vector<TextOffset> offsets(strings.size());
  const WithoutGil released;
  Heap heap(arena);
  for (size_t number = 0; number < offsets.size(); ++number) offsets[number] = heap.keep(strings[number]);
  finish_streaming();
  return share(std::move(offsets));
}

}  // namespace

void bind_runtime(nb::module_& module) {
  module.attr("SLACK") = kSlack;
  module.attr("ARENA_HEADER") = Arena::kHeader;
  module.def("reserve", reserve, "size"_a, "expected"_a,
             "Return aligned bytes that cost nothing until they are written.");

  nb::class_<Arena>(module, "Arena", "A block of memory of which threads claim parts, and which is freed all at once.",
                    nb::is_weak_referenceable())
      .def(nb::init<size_t>(), "capacity"_a)
      .def(nb::init<Shared<Byte>, size_t>(), "memory"_a, "used"_a)
      .def("claim", &Arena::claim, "size"_a, "Return the offset of bytes that start a cache line, or raise `Full`.")
      .def("keep_strings", keep_strings, "data"_a, "edges"_a,
           "Copy an Arrow array's strings, and return their int64 offsets.")
      .def("reset", &Arena::reset)
      .def_prop_ro("memory", &Arena::memory)
      .def_prop_ro("capacity", &Arena::capacity)
      .def_prop_ro("used", &Arena::used)
      .def_prop_ro("held", &Arena::held);

  nb::class_<BufferPool>(module, "BufferPool", "Lends buffers, and takes one back when the last view of it is gone.")
      .def(nb::new_(&new_buffer_pool), "idle_limit"_a, "allocate"_a = nb::none())
      .def("lend", &BufferPool::lend, "size"_a)
      .def("close", &BufferPool::close)
      .def_prop_ro("idle_bytes", &BufferPool::idle_bytes);

  nb::class_<Work>(module, "Work", "Native work, which needs no GIL.")
      .def("run", &Work::run, ReleasesGil(), "Do it all on this thread.")
      .def_prop_ro("seconds", &Work::seconds);

  nb::class_<Group>(module, "Group", "Counts the tasks that one result waits for.")
      .def(nb::new_([] { return std::make_shared<Group>(); }))
      .def_prop_ro("done", &Group::done)
      .def("check", &Group::check, "Raise the first error of its native tasks.");

  // The pool shares the C++ objects and not Python's, so a worker needs no GIL to let go of them.
  nb::class_<Pool>(module, "Pool", "The queue of native and Python tasks from which threads take their work.")
      .def(nb::init<>())
      .def(
          "submit",
          [](Pool& self, Group& group, Work& work, bool is_urgent) {
            self.submit(group.shared_from_this(), work.shared_from_this(), is_urgent);
          },
          "group"_a, "work"_a, "is_urgent"_a)
      .def("submit_token", nb::overload_cast<Pool::Token, bool>(&Pool::submit), "token"_a, "is_urgent"_a)
      .def("begin", &Pool::begin, "group"_a)
      .def("end", &Pool::end, "group"_a)
      .def("serve", &Pool::serve, "shift"_a, ReleasesGil())
      .def("wait", &Pool::wait, "group"_a, "helps"_a, ReleasesGil())
      .def("dismiss", &Pool::dismiss)
      .def("close", &Pool::close)
      .def_prop_ro("shift", &Pool::shift);
}

}  // namespace rowfeed::python
