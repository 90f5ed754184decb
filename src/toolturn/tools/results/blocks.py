"""Content that a tool asks for by name. Each block is built anew from checked parts, or replaced by a note.

So nothing unknown reaches the API, and no `cache_control` does: a marker in the history would hold one of a request's
four for good.
"""

import base64
import os
import sys
from collections.abc import Container, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ...logger import logger
from ...wire.content import text_block
from ...wire.json import JSON, clean, plain
from .formats import PDF, Refused, sniff
from .media import Media, wants_citations
from .values import Explicit, Renderer, as_bytes

MAX_FILE_BYTES = 200_000_000
MAX_LABELS = {"title": 500, "source": 2000, "context": 10_000}

_KINDS = ("text", "image", "document", "search_result", "tool_reference", "browser_state")


@dataclass(frozen=True, slots=True)
class Image(Explicit):
    """An image for the model to see: its bytes, or the path of its file."""

    data: bytes | os.PathLike[str] | str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Document(Explicit):
    """A PDF or a text for the model to read: its bytes, the `Path` of its file, or the text itself."""

    data: bytes | os.PathLike[str] | str = field(repr=False)
    _: KW_ONLY
    title: str | None = None
    context: str | None = None
    citations: bool = False


@dataclass(frozen=True, slots=True)
class SearchResult(Explicit):
    """One hit of a search. `text` may be several passages, which are cited one by one."""

    source: str
    title: str
    text: str | Sequence[str]
    _: KW_ONLY
    citations: bool = False


@dataclass(frozen=True, slots=True)
class Blocks(Explicit):
    """Content blocks in the API's own form."""

    blocks: Sequence[Any]


def is_explicit(value: Any) -> bool:
    """Whether the value is content rather than data."""
    kind = type(value)
    if issubclass(kind, Explicit):
        return True
    if (data := as_bytes(value)) is not None:
        return sniff(data) is not None
    if "PIL.Image" in sys.modules and issubclass(kind, getattr(sys.modules["PIL.Image"], "Image", ())):
        return True
    return str(kind.__module__).startswith("anthropic.") and getattr(value, "type", None) in _KINDS


def as_text(value: Any) -> str:
    return clean(value if type(value) is str else Renderer().text(value))


@dataclass(slots=True)
class Builder:
    """Makes legal blocks of explicit content."""

    media: Media
    tools: Container[str] | None
    browser: bool

    def build(self, value: Any) -> list[JSON]:
        try:
            return self._build(value)
        except Refused as refusal:
            reason = str(refusal)
        except OSError as error:
            reason = f"its file could not be read ({type(error).__name__})"
        except Exception:
            reason = "it is malformed"
        note = f"[{_noun(value)} left out: {reason}]"
        logger.warning("In a tool's result: %r", note)
        return [text_block(note)]

    def _build(self, value: Any) -> list[JSON]:
        if isinstance(value, dict):
            return self._block(value)
        if isinstance(value, Blocks):
            items = [value.blocks] if isinstance(value.blocks, dict | str) else value.blocks
            return [block for item in items for block in self.build(item)]
        if isinstance(value, SearchResult):
            return self._search_result(value)
        if isinstance(value, Document):
            labels = {"title": value.title, "context": value.context}
            return self._document(self._file_source(value.data), labels, value.citations)
        if isinstance(value, Image):
            return self._image(_read(value.data))
        if not is_explicit(value):
            return _texts([value])
        if (data := as_bytes(value)) is not None:
            return self._build(Document(data)) if sniff(data) == PDF else self._image(data)
        return self._block(plain(value)) if hasattr(value, "model_dump") else self._image(value)

    def _block(self, block: JSON) -> list[JSON]:
        match block:
            case {"type": "text", "text": text}:
                return _texts([text])
            case {"type": "image", "source": {"type": "base64", "data": data}}:
                return self._image(_decode(data))
            case {"type": "image", "source": {"type": "file", "file_id": str(file_id)}} if file_id:
                self.media.uploaded_image()
                return [{"type": "image", "source": {"type": "file", "file_id": as_text(file_id)}}]
            case {"type": "image" | "document", "source": {"type": "url", "url": str(url)}}:
                # The API fetches it for every request, and refuses them all once the link is dead.
                raise Refused(f"a link cannot be checked, so the tool must return the bytes of {as_text(url)[:2000]}")
            case {"type": "image"}:
                raise Refused("it has no usable source")
            case {"type": "document"}:
                return self._document(self._source(block.get("source")), block, wants_citations(block))
            case {"type": "search_result", "source": source, "title": title, "content": [*parts]}:
                texts = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
                return self._search_result(SearchResult(source, title, texts, citations=wants_citations(block)))
            case {"type": "tool_reference", "tool_name": str(name)} if name:
                if self.tools is not None and name not in self.tools:
                    raise Refused(f"there is no tool named {as_text(name)[:128]}")
                return [{"type": "tool_reference", "tool_name": as_text(name)}]
            case {"type": "browser_state", "tabs": [*tabs]} if self.browser and _legal_tabs(tabs):
                self.browser = False  # One to a result.
                return [
                    plain({key: block[key] for key in ("type", "state_changes") if block.get(key)} | {"tabs": tabs})
                ]
        return _texts([block])

    def _image(self, image: Any) -> list[JSON]:
        source, note = self.media.image(image)
        return [{"type": "image", "source": source}, *_texts([note] if note else [])]

    def _document(self, source: JSON, labels: JSON, citations: bool) -> list[JSON]:
        named = {key: _label(key, labels[key]) for key in ("title", "context") if labels.get(key)}
        block = {"type": "document", "source": source} | {key: text for key, text in named.items() if text}
        return [self._cite(block, citations)]

    def _source(self, source: Any) -> JSON:
        match source:
            case {"type": "base64", "data": data}:
                return self.media.pdf(_decode(data))
            case {"type": "text", "data": str(text)} | {"type": "content", "content": str(text)}:
                return self._file_source(text)
            case {"type": "content", "content": [*parts]}:
                built = [block for part in parts for block in self.build(part)]
                if built and all(block["type"] in ("text", "image") for block in built):
                    return {"type": "content", "content": built}
            case {"type": "file", "file_id": str(file_id)} if file_id:
                return {"type": "file", "file_id": as_text(file_id)}
        raise Refused("it has no usable source")

    def _file_source(self, data: Any) -> JSON:
        if not isinstance(data, str):
            data = _read(data)
            if sniff(data) == PDF:
                return self.media.pdf(data)
            try:
                data = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
            except UnicodeDecodeError:
                raise Refused("it is neither a PDF nor UTF-8 text") from None
        if not data.strip():
            raise Refused("it is empty")
        return {"type": "text", "media_type": "text/plain", "data": as_text(data)}

    def _search_result(self, hit: SearchResult) -> list[JSON]:
        source = _label("source", hit.source) or "unknown"
        content = _texts(hit.text if isinstance(hit.text, list | tuple) else [hit.text]) or _texts(["[empty text]"])
        block = {"type": "search_result", "source": source, "title": _label("title", hit.title or source) or "untitled"}
        return [self._cite(block | {"content": content}, hit.citations)]

    def _cite(self, block: JSON, wanted: bool) -> JSON:
        return block | {"citations": {"enabled": True}} if self.media.cited(block["type"], bool(wanted)) else block


def _texts(values: Sequence[Any]) -> list[JSON]:
    return [text_block(text) for text in map(as_text, values) if text.strip()]


def _label(key: str, value: Any) -> str:
    text, most = as_text(value).strip(), MAX_LABELS[key]
    return text if len(text) <= most else text[: most - 1] + "…"


def _legal_tabs(tabs: list[Any]) -> bool:
    named = all(isinstance(tab.get(key), str) for tab in tabs for key in ("tab_id", "title", "url"))
    return named and (not tabs or sum(tab.get("active") is True for tab in tabs) == 1)


def _read(data: Any) -> Any:
    if isinstance(data, str | os.PathLike):
        if os.stat(data).st_size > MAX_FILE_BYTES or not os.path.isfile(data):
            raise Refused(f"it is not a regular file of at most {MAX_FILE_BYTES:,} bytes")
        with open(data, "rb") as file:
            return file.read()
    raw = as_bytes(data)
    return data if raw is None else raw


def _decode(data: Any) -> Any:
    """The bytes of a source's `data`, which the SDK also lets be a path or a buffer."""
    if not isinstance(data, str):
        data = _read(data)
        if sniff(data):
            return data
        data = data.decode("latin-1")
    try:
        return base64.b64decode(data.partition(",")[2] if data.startswith("data:") else data)
    except ValueError:
        raise Refused("its data is not base64") from None


def _noun(value: Any) -> str:
    if type(value) is dict and type(kind := value.get("type")) is str and kind in _KINDS:
        return kind
    if isinstance(value, bytes | bytearray):
        return "document" if value.startswith(b"%PDF") else "image"
    return "document" if isinstance(value, Document) else "image" if "Image" in type(value).__name__ else "content"
