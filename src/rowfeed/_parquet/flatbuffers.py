"""Finds the parts of a serialized Arrow schema that PyArrow does not show. PyArrow must have verified the bytes."""

import struct
from dataclasses import dataclass


@dataclass(frozen=True)
class FlatTable:
    """A FlatBuffers table. Its fields are known by their places in Arrow's Schema.fbs."""

    data: bytes
    start: int

    @classmethod
    def schema_in(cls, message: bytes) -> "FlatTable":
        # After a marker, which old writers left out, and a size comes a Message, whose third field is its header.
        return cls(message, 0)._follow(8 if message.startswith(b"\xff" * 4) else 4).table(2)

    def offset(self, place: int) -> int | None:
        """Return where a field lies, or None if it is absent."""
        layout, entry = self.start - self._number(self.start), 4 + 2 * place
        distance = self._number(layout + entry, "<H") if entry < self._number(layout, "<H") else 0
        return self.start + distance if distance else None

    def number(self, place: int, form: str) -> int:
        at = self.offset(place)
        return 0 if at is None else self._number(at, form)

    def table(self, place: int) -> "FlatTable":
        at = self.offset(place)
        if at is None:
            raise ValueError("its Arrow schema lacks a part")
        return self._follow(at)

    def tables(self, place: int) -> list["FlatTable"]:
        if self.offset(place) is None:
            return []
        start = self.table(place).start
        return [self._follow(start + 4 + 4 * item) for item in range(self._number(start))]

    def string(self, place: int) -> str:
        start = self.table(place).start
        return self.data[start + 4 : start + 4 + self._number(start)].decode()

    def _follow(self, at: int) -> "FlatTable":
        return FlatTable(self.data, at + self._number(at))

    def _number(self, at: int, form: str = "<i") -> int:
        return int(struct.unpack_from(form, self.data, at)[0])
