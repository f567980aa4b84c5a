// check_core FOLDER MUTATIONS: holds the core to the values that write_cases.py has put in the folder, and then feeds
// the fuzzer's target that many seeded mutations of the files.
#include <filesystem>
#include <fstream>
#include <set>

#include "column.h"
#include "order/permutation.h"
#include "order/shuffle.h"

namespace rowfeed::checks {
namespace {

using std::filesystem::path;

std::vector<Byte> contents(const path& file) {
  std::vector<Byte> bytes(std::filesystem::file_size(file));
  CHECK(std::ifstream(file, std::ios::binary).read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes)));
  return bytes;
}

std::set<path> files_in(const path& folder) { return {std::filesystem::directory_iterator(folder), {}}; }

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const Byte*>(values.data()), values.size() * sizeof(T)};
}

void check_file(std::vector<Byte> input, Bytes expected) {
  for (input[2] = 0; input[2] < 4; ++input[2]) {
    for (input[0] = 0; input[0] < static_cast<Byte>(Form::Count); ++input[0], ++input[1]) {
      const auto form = static_cast<Form>(input[0]);
      const auto hashes = read_both_ways(input, true);
      CHECK(hashes || form == Form::NoNulls || form == Form::Cast || form == Form::Shaped);
      CHECK(form != Form::Levels || std::ranges::equal(bytes_of(*hashes), expected));
    }
  }
}

void check_cast(const path& file) {
  const std::string name = file.filename();
  const auto from = static_cast<Type>(std::stoi(name)), to = static_cast<Type>(std::stoi(&name[name.find('-') + 1]));
  const auto bytes = contents(file);
  const size_t count = bytes.size() / (width_of(from) + width_of(to));
  std::vector<Byte> result(count * width_of(to));
  CHECK(count && cast(from, to, bytes.data(), result.data(), count) == count);
  CHECK(std::ranges::equal(result, Bytes(bytes).last(result.size())));
}

// Saved states stand for these orders, so every processor must give them.
void check_orders() {
  const auto order = std::make_shared<std::vector<int32_t>>(10'000);
  Shuffle({*order, order}, 0, 7).run();
  CHECK(fnv1a(bytes_of(*order)) == 0x8E5691418E038EDD);
  const Permutation permutation{10'000, 7, {0}, {10'000}};
  CHECK(fnv1a(bytes_of(permutation.evaluate())) == 0xB28B128EB0C6DE05);
}

// Returns how many of the mutations could still be read.
size_t check_mutations(const std::vector<std::vector<Byte>>& inputs, size_t mutations) {
  constexpr Byte kExtremes[] = {0, 1, 0x7F, 0x80, 0xFF};
  Random random{0};
  size_t read = 0;
  for (size_t number = 0; number < mutations; ++number) {
    std::vector<Byte> input = inputs[random.below(inputs.size())];
    store(input.data(), random.state);
    for (size_t changes = 1 + random.below(3); changes; --changes) {
      Byte& byte = input[random.below(input.size())];
      const size_t choices[] = {byte + 1u, byte - 1u, byte ^ 1u << random.below(8), kExtremes[random.below(5)]};
      byte = static_cast<Byte>(choices[random.below(4)]);
    }
    read += read_both_ways(input, false).has_value();
  }
  return read;
}

void check_all(const path& folder, size_t mutations) {
  std::vector<std::vector<Byte>> inputs;
  for (const path& file : files_in(folder / "inputs")) {
    if (!codecs()->zstd() && file.filename().string().find("-zstd-") != std::string::npos) continue;
    check_file(inputs.emplace_back(contents(file)), contents(folder / "rows" / file.filename()));
  }
  for (const path& file : files_in(folder / "casts")) check_cast(file);
  check_orders();
  check_threads(Bytes(contents(folder / "inputs/counting")).subspan(kPlanBytes),
                Bytes(contents(folder / "inputs/counting-lists")).subspan(kPlanBytes));
  const size_t read = check_mutations(inputs, mutations);
  CHECK(read >= mutations / 10 && read <= mutations - mutations / 10);
  std::printf("The core is right on %zu files, %s zstd. It read %zu of %zu mutations, and refused the rest.\n",
              inputs.size(), codecs()->zstd() ? "with" : "without", read, mutations);
}

}  // namespace
}  // namespace rowfeed::checks

int main(int count, char** arguments) {
  CHECK(count == 3);
  rowfeed::checks::check_all(arguments[1], std::stoul(arguments[2]));
}
