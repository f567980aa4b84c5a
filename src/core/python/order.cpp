// Shuffles, permutations and packing.
#include "order/bin_packing.h"
#include "order/permutation.h"
#include "order/shuffle.h"
#include "python/seam.h"

namespace rowfeed::python {

void bind_order(nb::module_& module) {
  nb::class_<Shuffle, Work>(module, "Shuffle",
                            "Fills an int32 array with a permutation of the numbers from `first` on.")
      .def(nb::new_([](Shared<int32_t> order, int32_t first, uint64_t key) {
             return std::make_shared<Shuffle>(std::move(order), first, key);
           }),
           "order"_a, "first"_a, "key"_a);

  module.def(
      "shuffle_part",
      [](const Shared<int32_t>& order, int32_t first, uint64_t key, int32_t start, int32_t rows,
         const Shared<int64_t>& picks) { shuffle_part(order, first, key, start, rows, picks); },
      "order"_a, "first"_a, "key"_a, "start"_a, "rows"_a, "picks"_a, ReleasesGil(),
      "Find the rows that a shuffle puts at some places, as ascending `picks` and their `order`.");

  nb::class_<Permutation>(module, "Permutation", "Some places of an order in which every `rows` are a permutation.")
      .def(nb::init<size_t, uint64_t, std::vector<size_t>, std::vector<size_t>>(), "rows"_a, "key"_a, "starts"_a,
           "counts"_a)
      .def("__len__", &Permutation::size)
      .def(
          "evaluate", [](const Permutation& self) { return share(self.evaluate()); },
          "Return each place's row, as int32.");

  module.def(
      "pack_rows",
      [](const Shared<const int64_t>& lengths, int64_t seq_len, const Shared<int64_t>& rows) {
        return pack_rows(lengths, seq_len, rows);
      },
      "lengths"_a, "seq_len"_a, "rows"_a, ReleasesGil(), "Write each document's row, and return the number of rows.");
}

}  // namespace rowfeed::python
