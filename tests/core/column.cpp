#include "column.h"

#include <sanitizer/asan_interface.h>

namespace rowfeed::checks {
namespace {

constexpr size_t kWindowBytes = 2 << 20, kMostSlots = 1 << 14, kMostGroups = 8;

struct FileInMemory : File {
  explicit FileInMemory(Bytes given) : bytes(given) {}

  void read(std::span<Byte> target, size_t offset) override {
    CHECK(offset <= bytes.size() && target.size() <= bytes.size() - offset);
    std::copy_n(bytes.data() + offset, target.size(), target.data());
  }

  Bytes bytes;
};

uint32_t crc32(Bytes data, uint32_t before) {
  uint32_t state = ~before;
  for (const Byte byte : data) {
    state ^= byte;
    for (int bit = 0; bit < 8; ++bit) state = state >> 1 ^ (state & 1 ? 0xEDB88320 : 0);
  }
  return ~state;
}

std::optional<Leaf> first_leaf(std::span<const SchemaElement> elements) {
  constexpr int64_t kOptional = 1, kRepeated = 2;
  const std::optional<Type> physical[] = {Type::Bool,    Type::Int32,   Type::Int64,  Type::UInt32,
                                          Type::Float32, Type::Float64, std::nullopt, Type::Float16};
  Leaf leaf;
  for (const SchemaElement& element : elements.subspan(1)) {
    leaf.max_level += element.repetition == kOptional || element.repetition == kRepeated;
    if (element.repetition == kRepeated) {
      leaf.element_level = leaf.max_level;
      if (!leaf.depth++) leaf.list_level = leaf.max_level;
    }
    if (leaf.max_level >> kDefinitionBits || leaf.depth >> (8 - kDefinitionBits)) break;
    if (element.children > 0) continue;
    leaf.stored = leaf.type = physical[element.physical & 7];
    return leaf;
  }
  return std::nullopt;
}

void give_form(Leaf& leaf, Form form) {
  if (form == Form::Levels) {
    leaf.marks = Marks::Levels;
    for (Byte level = 0; level <= leaf.max_level; ++level) leaf.level_map.push_back(level);
  }
  if (form == Form::Presence || form == Form::Flat) leaf.marks = Marks::Presence;
  if (form == Form::Filled && leaf.type) leaf.null_bits = 1;
  if (form == Form::NoNulls) leaf.nulls_allowed = false;
  if (form == Form::Cast && leaf.type == Type::Int32) leaf.type = Type::Int16;
  if (form == Form::Cast && leaf.type == Type::Float32) leaf.type = Type::Float64;
  if (form == Form::Categories && (!leaf.type || leaf.type == Type::Int32 || leaf.type == Type::Int64)) {
    leaf.type = Type::Int32;
    leaf.categories = std::make_shared<Categories>(shared<uint64_t>({mix(1), mix(2)}), Strings{}, 1000);
  }
  if (form == Form::Lengths) leaf.only_lengths = leaf.depth > 0;
  if (form == Form::Shaped && leaf.depth) leaf.inner_shape.assign(leaf.depth - 1u, 2);
}

// ASan reports any touch of this arena's bytes until they are claimed.
const std::shared_ptr<Arena>& empty_window() {
  static const auto arena = std::make_shared<Arena>(kWindowBytes);
  ASAN_POISON_MEMORY_REGION(arena->data(), Arena::kHeader + (arena->held() ? arena->used() : kWindowBytes));
  arena->reset();
  return arena;
}

}  // namespace

const std::shared_ptr<const Codecs>& codecs() {
  static const auto made =
      std::make_shared<const Codecs>(std::map<Codec, Codecs::Decompress>(), crc32, "libzstd.so.1", "libz.so.1");
  return made;
}

std::optional<Column> Column::open(Bytes file, Form form, size_t copies, size_t cache_bytes) {
  if (file.size() < 8) return std::nullopt;
  const size_t footer_size = std::min<size_t>(load<uint32_t>(&file[file.size() - 8]), file.size() - 8);
  const Bytes data = file.first(file.size() - 8 - footer_size);
  // A copy has no bytes after it, so ASan sees a read beyond its end.
  const std::vector<Byte> footer_bytes(data.end(), file.end() - 8);
  Footer footer;
  try {
    footer = read_footer(footer_bytes, std::ssize(data));
  } catch (const Damaged&) {
    return std::nullopt;
  }
  auto leaf = first_leaf(footer.elements);
  if (!leaf || footer.chunks.empty()) return std::nullopt;
  give_form(*leaf, form);
  const bool is_flat = form == Form::Flat, is_list = leaf->depth && !is_flat;
  const size_t fields = is_list ? 1 : copies;

  std::vector<Chunk> chunks;
  std::vector<int64_t> edges{0};
  size_t slots = 0;
  for (size_t group = 0; group < std::min(footer.rows.size(), kMostGroups); ++group) {
    if (!footer.rows[group]) continue;
    const Chunk& chunk = footer.chunks[group * (footer.chunks.size() / footer.rows.size())];
    if ((slots += static_cast<size_t>(chunk.values)) > kMostSlots || chunk.codec > 7) return std::nullopt;
    chunks.insert(chunks.end(), fields, chunk);
    edges.push_back(edges.back() + (is_flat ? chunk.values : footer.rows[group]));
  }
  const auto table = std::make_shared<Table>();
  const auto is_direct = std::shared_ptr<bool[]>(new bool[chunks.size()]);
  table->is_direct = {{is_direct.get(), std::fill_n(is_direct.get(), chunks.size(), true)}, is_direct};
  table->blocks = {{0, fields, leaf->width(), is_list, leaf->marks != Marks::None}};
  table->leaves.emplace_back(fields, leaf);
  table->chunks = shared(chunks);
  table->group_schemas = shared(std::vector<int64_t>(edges.size() - 1));
  table->group_edges = shared(edges);
  table->is_flat = is_flat;
  table->codecs = codecs();

  Column column;
  column.file_ = std::make_shared<FileInMemory>(data);
  column.bookmarks_ = std::make_shared<Bookmarks>(table, cache_bytes);
  return column;
}

std::vector<RowRange> Column::whole() const {
  std::vector<RowRange> ranges;
  for (size_t group = 0; group < table().group_schemas.size(); ++group) {
    ranges.push_back({group, 0, 0, {0, static_cast<int64_t>(table().rows_of(group))}, {}});
  }
  return ranges;
}

Filling Column::start(std::vector<RowRange> ranges) {
  std::vector<size_t> rows;
  for (RowRange& range : ranges) {
    range.slot = rows.size();
    for (const Run& run : range.runs()) {
      for (int64_t row = run.start; row < run.stop; ++row) {
        rows.push_back(static_cast<size_t>(table().group_edges[range.group] + row));
      }
    }
  }
  const Block& block = table().blocks.front();
  const auto& arena = empty_window();
  const size_t marks = arena->claim(rows.size() * block.fields);
  const Fill::Destination window{arena, {arena->claim(rows.size() * block.stride()), marks}};
  const auto has_failed = std::make_shared<std::atomic<bool>>();
  const auto give_up = [has_failed](size_t, size_t, Problem, const std::string&) -> std::optional<Scalars> {
    *has_failed = true;
    return std::nullopt;
  };
  return {std::make_shared<Fill>(bookmarks_, decoders_, window, std::move(ranges), std::vector{file_}, give_up), window,
          std::move(rows), has_failed};
}

std::optional<std::vector<std::pair<size_t, uint64_t>>> Column::read(std::vector<RowRange> ranges) {
  const Filling filling = start(std::move(ranges));
  try {
    filling.fill->run();
  } catch (const Full&) {
    return std::nullopt;
  }
  if (*filling.has_failed) return std::nullopt;
  std::vector<std::pair<size_t, uint64_t>> hashes;
  for (const size_t row : filling.rows) hashes.emplace_back(row, hash_of(filling.window, hashes.size()));
  return hashes;
}

uint64_t Column::hash_of(const Fill::Destination& window, size_t slot) const {
  const Block& block = table().blocks.front();
  const Leaf& leaf = *table().leaves[0][0];
  const Byte* const memory = window.arena->data();
  const size_t used = Arena::kHeader + window.arena->used(), width = leaf.width();
  uint64_t hash = fnv1a({});
  const auto add = [&](size_t offset, size_t size) {
    CHECK(offset >= Arena::kHeader && offset <= used && size <= used - offset);
    for (size_t at = offset; at < offset + size; ++at) hash = (hash ^ memory[at]) * 0x100000001B3;
  };

  const size_t last = (slot + 1) * block.fields - 1;
  size_t values = window.blocks[0] + last * width, marks = window.blocks[1] + last, count = 1;
  if (block.is_list) {
    const size_t place = window.blocks[0] + slot * sizeof(Span);
    const auto span = load<Span>(memory + place);
    if (leaf.marks != Marks::Levels) add(place + offsetof(Span, length), sizeof span.length);
    values = static_cast<size_t>(span.values);
    marks = static_cast<size_t>(span.marks);
    count = leaf.only_lengths ? 0 : span.size();
  }
  for (; count; --count, values += width, ++marks) {
    if (leaf.marks != Marks::None) add(marks, 1);
    if (leaf.marks == Marks::Levels && memory[marks] % (1 << kDefinitionBits) < leaf.max_level) continue;
    if (leaf.type) {
      add(values, width);
    } else if (const auto text = load<TextOffset>(memory + values)) {
      add(text + 4, load<uint32_t>(memory + text));
    }
  }
  return hash;
}

}  // namespace rowfeed::checks
