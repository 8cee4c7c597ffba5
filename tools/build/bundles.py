"""usage: python bundles.py OUTPUT INPUT ...

Reads and writes clang's offload bundles, which hold one code object for each arch. The build compiles each arch alone,
so that cores can share the work, and joins the results here, because the HIP runtime wants one bundle for each source.
"""

import re
import struct
import sys
from pathlib import Path

_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_COUNT = struct.Struct("<Q")
_ENTRY = struct.Struct("<3Q")  # The offset and the size of the code, and the length of the target's name.
_ALIGNMENT = 4096  # The runtime maps code objects by the page.


def read(path: Path) -> dict[str, bytes]:
    """The code for each target in the file's bundle. The file may be a bare bundle, or an object that embeds one."""
    _, magic, rest = path.read_bytes().partition(_MAGIC)
    if not magic:
        raise ValueError(f"{path} holds no uncompressed offload bundle")
    bundle = magic + rest
    (count,) = _COUNT.unpack_from(bundle, len(_MAGIC))
    position = len(_MAGIC) + _COUNT.size
    entries = {}
    for _ in range(count):
        offset, size, name_length = _ENTRY.unpack_from(bundle, position)
        position += _ENTRY.size
        entries[bundle[position : position + name_length].decode()] = bundle[offset : offset + size]
        position += name_length
    return entries


def code_objects(path: Path) -> dict[str, bytes]:
    """The ELF image for each arch in the file's bundle."""
    return {arch[0]: code for target, code in read(path).items() if (arch := re.search(r"gfx\w+", target))}


def write(path: Path, entries: dict[str, bytes]) -> None:
    header = _MAGIC + _COUNT.pack(len(entries))
    header_size = len(header) + sum(_ENTRY.size + len(target) for target in entries)
    body = b""
    for target, code in entries.items():
        body += bytes(-(header_size + len(body)) % _ALIGNMENT)
        header += _ENTRY.pack(header_size + len(body), len(code), len(target)) + target.encode()
        body += code
    path.write_bytes(header + body)


if __name__ == "__main__":
    output, *inputs = map(Path, sys.argv[1:])
    write(output, {target: code for one in inputs for target, code in read(one).items()})
