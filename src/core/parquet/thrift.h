// Thrift's compact protocol, in which Parquet writes footers and page headers.
#pragma once

#include <utility>

#include "base/cursor.h"

namespace rowfeed::thrift {

// One value at a cursor. Its reader may take it in one way, or leave it to be skipped. A value of another kind than the
// reader expects counts as absent.
class Value {
 public:
  static Value root(Cursor& cursor) { return {cursor, Kind::Struct, 0}; }

  // Returns -1 for a value that is no integer.
  int64_t integer() { return take(Kind::I16) || take(Kind::I32) || take(Kind::I64) ? cursor_.zigzag() : -1; }

  bool is_false() const { return kind_ == Kind::False; }

  Cursor binary() { return take(Kind::Binary) ? cursor_.section(cursor_.varint()) : Cursor(); }

  // Calls `visit(number, value)` for each field of a struct.
  template <class Visit>
  void fields(Visit&& visit) {
    if (!take(Kind::Struct)) return;
    int16_t number = 0;
    while (const auto header = cursor_.read<Byte>()) {
      number = static_cast<int16_t>(header >> 4 ? number + (header >> 4) : cursor_.zigzag());
      Value field = inner(header & 15);
      visit(number, field);
      field.skip();
    }
  }

  // Calls `visit(value)` for each item of a list.
  template <class Visit>
  void items(Visit&& visit) {
    if (!take(Kind::List) && !take(Kind::Set)) return;
    const auto header = cursor_.read<Byte>();
    for (uint64_t left = header >> 4 == 15 ? cursor_.varint() : header >> 4; left > 0; --left) {
      Value item = inner(header & 15);
      // In a list, a bool takes a byte.
      if (item.kind_ == Kind::True || item.kind_ == Kind::False) item.kind_ = Kind::I8;
      visit(item);
      item.skip();
    }
  }

  void skip();

 private:
  enum class Kind : Byte { Stop, True, False, I8, I16, I32, I64, Double, Binary, List, Set, Map, Struct };
  // Real footers nest six deep.
  static constexpr int kMostDepth = 32;

  Value(Cursor& cursor, Kind kind, int depth) : cursor_(cursor), kind_(kind), depth_(depth) {}

  Value inner(int kind) const {
    if (depth_ == kMostDepth) throw Damaged("its Thrift structs nest too deeply");
    return {cursor_, static_cast<Kind>(kind), depth_ + 1};
  }

  bool take(Kind kind) { return kind_ == kind && !std::exchange(is_taken_, true); }

  Cursor& cursor_;
  Kind kind_;
  int depth_;
  bool is_taken_ = false;
};

inline void Value::skip() {
  if (is_taken_) return;
  switch (kind_) {
    case Kind::True:
    case Kind::False:
      return;
    case Kind::I8:
      return cursor_.skip(1);
    case Kind::Double:
      return cursor_.skip(8);
    case Kind::I16:
    case Kind::I32:
    case Kind::I64:
      cursor_.varint();
      return;
    case Kind::Binary:
      return cursor_.skip(cursor_.varint());
    case Kind::List:
    case Kind::Set:
      return items([](Value&) {});
    case Kind::Struct:
      return fields([](int, Value&) {});
    default:
      throw Damaged("it is not valid Thrift");
  }
}

}  // namespace rowfeed::thrift
