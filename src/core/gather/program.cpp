#include "gather/program.h"

#include <algorithm>
#include <map>

namespace rowfeed {
namespace {

// Below this many columns, fetching each on its own is as quick as transposing their band.
constexpr size_t kColumnsWorthTransposing = 4;

bool follows(const Member& next, const Member& last) {
  const Field &a = last.field, &b = next.field;
  return !a.is_list && a.block == b.block && a.place + last.count == b.place && a.type == b.type &&
         a.is_text == b.is_text && a.has_marks == b.has_marks && last.missing == next.missing;
}

void join_neighbours(std::vector<Member>& members) {
  std::vector<Member> joined;
  for (const Member& member : members) {
    if (!joined.empty() && follows(member, joined.back())) {
      joined.back().count += member.count;
    } else {
      joined.push_back(member);
    }
  }
  members = std::move(joined);
}

// Members of one type that lack no value are put together as they are, and then cast in one go.
bool has_one_type(const std::vector<Member>& members) {
  return std::ranges::all_of(members, [&](const Member& each) {
    const Field& field = each.field;
    return field.type == members.front().field.type && !field.is_list && !field.has_marks && !each.missing.includes_nan;
  });
}

}  // namespace

Program::Program(std::vector<Copy> given) : copies(std::move(given)) {
  std::map<size_t, size_t> lone_columns;  // by band
  for (Copy& copy : copies) {
    auto* const matrix = std::get_if<MatrixCopy>(&copy);
    if (!matrix || matrix->members.empty()) continue;
    join_neighbours(matrix->members);
    const Member& first = matrix->members.front();
    if (!matrix->means.empty()) {
      matrix->staged = Type::Float64;
    } else if (has_one_type(matrix->members)) {
      matrix->staged = first.field.type;
    }
    for (const Member& member : matrix->members) {
      if (!member.field.is_list && member.count == 1 &&
          ++lone_columns[member.field.block] == kColumnsWorthTransposing) {
        transposed.push_back(member.field);
      }
    }
  }
}

}  // namespace rowfeed
