"""What NVIDIA's assembler has given each kernel, read from the ELF file that it writes."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

_SECTION, _SYMBOL_BYTES = struct.Struct("<I20xQQ24x"), 24  # A section's name, place and size.
_HAS_SIZE, _STACK_BYTES, _REGISTER_COUNT = 4, 0x12, 0x2F  # A format of attributes, and two of their tags.


class Resources(NamedTuple):
    registers: int  # Of a thread.
    spilled_bytes: int  # Of a thread: all that it keeps in local memory.
    shared_bytes: int  # Of a block.


def _name(strings: bytes, start: int) -> str:
    return strings[start : strings.index(b"\0", start)].decode()


def _sections(cubin: bytes) -> dict[str, bytes]:
    table, count, names = struct.unpack_from("<40xQ12xHH", cubin)
    headers = [_SECTION.unpack_from(cubin, table + number * _SECTION.size) for number in range(count)]
    contents = [(name, cubin[start : start + size]) for name, start, size in headers]
    return {_name(contents[names][1], name): content for name, content in contents}


def _attributes(cubin: bytes) -> Iterator[tuple[tuple[str, int], int]]:
    """Each kernel's counts, by its name and their tag."""
    sections, position = _sections(cubin), 0
    while position < len(records := sections[".nv.info"]):
        form, tag, size = struct.unpack_from("<BBH", records, position)
        if form == _HAS_SIZE and tag in (_STACK_BYTES, _REGISTER_COUNT):
            symbol, count = struct.unpack_from("<II", records, position + 4)
            (start,) = struct.unpack_from("<I", sections[".symtab"], symbol * _SYMBOL_BYTES)
            yield (_name(sections[".strtab"], start), tag), count
        position += 4 + size * (form == _HAS_SIZE)


def resources_of(cubin: bytes, ptx: str) -> dict[str, Resources]:
    """By each kernel's symbol. Shared memory is the static part alone."""
    counts, found = dict(_attributes(cubin)), {}
    for text in ptx.split(".entry ")[1:]:
        symbol = text.partition("(")[0]
        # The cubin's own figure includes a reserve on some generations only.
        shared = sum(map(int, re.findall(r"\.shared \.align \d+ \.b8 \w+\[(\d+)\]", text)))
        found[symbol] = Resources(counts[symbol, _REGISTER_COUNT], counts[symbol, _STACK_BYTES], shared)
    return found
