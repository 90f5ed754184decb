"""Is this a whole image or PDF, and how big? Judged from the bytes alone, in bounded memory, without Pillow."""

import re
import struct
import zlib
from collections.abc import Iterator

PDF = "application/pdf"
MAX_PIXELS = 89_000_000  # Just under what Pillow takes for a decompression bomb.

_MAGIC = re.compile(rb"(\x89PNG\r\n\x1a\n)|(\xff\xd8\xff)|(GIF8[79]a)|(RIFF....WEBP)|(%PDF-\d)", re.DOTALL)
_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", PDF)
_ADAM7 = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
_PAGE = re.compile(rb"/Type\s*/Page(?![A-Za-z0-9])")
_OBJECT_STREAM = re.compile(rb"/ObjStm\b.{0,500}?stream\r?\n", re.DOTALL)
_MAX_INFLATED = 64_000_000
DAMAGED = "it is truncated or corrupt"


class Refused(Exception):
    """Content cannot be sent. The message completes a note to the model, so it holds nothing private."""


def sniff(data: bytes) -> str | None:
    """The media type, if it is one that the API takes."""
    magic = _MAGIC.match(data)
    return _TYPES[magic.lastindex - 1] if magic and magic.lastindex else None


def image_size(data: bytes) -> tuple[int, int]:
    """The width and height of an image whose structure is whole."""
    reader = dict(zip(_TYPES, (_png, _jpeg, _gif, _webp), strict=False)).get(sniff(data) or "")
    if not reader:
        raise Refused("it is not a PNG, JPEG, GIF or WebP image")
    try:
        return check_size(*reader(data))
    except (struct.error, zlib.error, LookupError, ValueError):
        raise Refused(DAMAGED) from None


def check_size(width: int, height: int) -> tuple[int, int]:
    if not 0 < width * height <= MAX_PIXELS:
        raise Refused(f"it is {width}x{height} pixels, and an image must have between 1 and {MAX_PIXELS:,}")
    return width, height


def _png(data: bytes) -> tuple[int, int]:
    name, width, height, depth, color, interlaced = struct.unpack_from(">4sIIBB2xB", data, 12)
    check_size(width, height)
    if name != b"IHDR" or depth not in (1, 2, 4, 8, 16):
        raise ValueError
    bits = depth * {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[color]
    passes = _ADAM7 if interlaced else ((0, 0, 1, 1),)
    grids = [(len(range(x, width, dx)), len(range(y, height, dy))) for x, y, dx, dy in passes]
    due = sum(rows * (1 + (columns * bits + 7) // 8) for columns, rows in grids if columns)
    at, inflater = 8, zlib.decompressobj()
    while name != b"IEND":
        length, name = struct.unpack_from(">I4s", data, at)
        end = at + 8 + length
        if struct.unpack_from(">I", data, end)[0] != zlib.crc32(data[at + 4 : end]):
            raise ValueError
        if name == b"IDAT":
            for start in range(at + 8, end, 16_384):  # A piece inflates to 17 MB at most.
                due -= len(inflater.decompress(data[start : min(start + 16_384, end)]))
                if due < 0:
                    raise ValueError
        at = end + 4
    if due:
        raise ValueError
    return width, height


def _jpeg(data: bytes) -> tuple[int, int]:
    at, width, height = 2, 0, 0
    while True:
        at = data.index(b"\xff", at)
        marker, length = struct.unpack_from(">BH", data, at + 1)
        if marker == 0xDA:  # The pixels start here; they must reach the end marker.
            data.index(b"\xff\xd9", at)
            return width, height
        if 0xC0 <= marker <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):
            height, width = struct.unpack_from(">HH", data, at + 5)
        at += 1 if marker == 0xFF else 2 + length


def _gif(data: bytes) -> tuple[int, int]:
    def palette(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at, frames = 13 + palette(flags), 0
    while data[at] != 0x3B or not frames:
        if data[at] not in (0x21, 0x2C):
            raise ValueError
        frames += data[at] == 0x2C
        at += 11 + palette(data[at + 9]) if data[at] == 0x2C else 2
        while data[at]:
            at += data[at] + 1
        at += 1
    return width, height


def _webp(data: bytes) -> tuple[int, int]:
    length, kind = struct.unpack_from("<I4x4s", data, 4)
    if len(data) < length + 8:
        raise ValueError
    if kind == b"VP8X":
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if kind == b"VP8L" and data[20] == 0x2F:
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if kind == b"VP8 " and data[23:26] == b"\x9d\x01\x2a":
        width, height = struct.unpack_from("<HH", data, 26)
        return width & 0x3FFF, height & 0x3FFF
    raise ValueError


def pdf_pages(data: bytes) -> int:
    """The pages of a PDF that is whole and not encrypted. A page that was edited in place may count twice."""
    if sniff(data) != PDF:
        raise Refused("it is not a PDF")
    if b"%%EOF" not in data.rstrip(b"\0\r\n ")[-1024:]:
        raise Refused(DAMAGED)
    if re.search(rb"/Encrypt\s*(?:\d+\s+\d+\s+R|<<)", data):
        raise Refused("it is encrypted")
    pages = sum(len(_PAGE.findall(part)) for part in (data, *_object_streams(data)))
    if not pages:
        raise Refused("it is corrupt or has no pages")
    return pages


def _object_streams(data: bytes) -> Iterator[bytes]:
    """Since PDF 1.5, pages may be described inside compressed streams."""
    end, room = 0, _MAX_INFLATED
    while stream := _OBJECT_STREAM.search(data, end):
        start = stream.end()
        header = data[max(start - 600, end) : start].rpartition(b" obj")[2]
        try:
            end = data.index(b"endstream", start)
            objects = zlib.decompressobj().decompress(data[start:end], room) if b"/Flate" in header else b""
        except (zlib.error, ValueError):
            raise Refused(DAMAGED) from None
        if (room := room - len(objects)) <= 0:
            raise Refused(f"its structure inflates to more than {_MAX_INFLATED:,} bytes")
        yield objects
