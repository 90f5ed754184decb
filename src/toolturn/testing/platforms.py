"""How the platforms differ on the wire. Past this module, every request is one to the Claude API."""

import base64
import re
import struct
import zlib
from dataclasses import dataclass

import msgspec

from ..wire.json import JSON, decode, encode
from ..wire.request import VERSION

_MB = 1024 * 1024
_OLD_VERSIONS = {"bedrock-2023-05-31": "2023-06-01", "vertex-2023-10-16": "2023-06-01"}
_AWS_ERRORS = {
    "overloaded_error": "serviceUnavailableException",
    "rate_limit_error": "throttlingException",
    "timeout_error": "modelTimeoutException",
    "api_error": "internalServerException",
}

_object = msgspec.json.Decoder(JSON).decode


@dataclass(frozen=True)
class Request:
    body: JSON
    version: str
    betas: list[str]
    counting: bool
    """It asks for a token count, not for a message."""


class _MovedHeaders(msgspec.Struct):
    """Headers that Bedrock and Vertex take in the body."""

    anthropic_version: str = ""
    anthropic_beta: tuple[str, ...] = ()


class Platform:
    """The Claude API. Any prefix may stand before a path, as it does behind a gateway."""

    path = re.compile(r".*/v1/messages(?P<count>/count_tokens)?")
    max_bytes = 128 * _MB
    stream_type = "text/event-stream; charset=utf-8"

    def __init__(self, route: re.Match[str]) -> None:
        self.route = route

    def request(self, data: bytes, headers: dict[str, str]) -> Request:
        """Raises `ValueError` for a body that cannot be read."""
        body = self.restore(_object(data))
        moved = msgspec.convert(body, _MovedHeaders)
        version = moved.anthropic_version or headers.get("anthropic-version", VERSION)
        betas = [*re.findall(r"[^,\s]+", headers.get("anthropic-beta", "")), *moved.anthropic_beta]
        return Request(body, _OLD_VERSIONS.get(version, version), betas, bool(self.route["count"]))

    def restore(self, body: JSON) -> JSON:
        """The body with what the platform moved into the path."""
        return body

    def count(self, tokens: int) -> JSON:
        return {"input_tokens": tokens}

    def frame(self, kind: str, data: bytes) -> bytes:
        """One event of a stream."""
        return b"event: %s\ndata: %s\n\n" % (kind.encode(), data)


class Foundry(Platform):
    path = re.compile(r".*/anthropic/v1/messages(?P<count>/count_tokens)?")
    max_bytes = 32 * _MB


class Vertex(Platform):
    path = re.compile(
        r".*/publishers/anthropic/models/(?:(?P<count>count-tokens)|(?P<model>.+)):(?:streamR|r)awPredict"
    )
    max_bytes = 30 * _MB

    def restore(self, body: JSON) -> JSON:
        return body if self.route["count"] else body | {"model": self.route["model"]}


class Bedrock(Platform):
    path = re.compile(r".*?/model/(?P<model>.+)/(?:invoke(?P<stream>-with-response-stream)?|(?P<count>count-tokens))")
    max_bytes = 20 * _MB
    stream_type = "application/vnd.amazon.eventstream"

    def restore(self, body: JSON) -> JSON:
        match body:
            case {"input": {"invokeModel": {"body": str(counted)}}} if self.route["count"]:
                body = _object(base64.b64decode(counted))
        return body | {"model": self.route["model"]} | ({"stream": True} if self.route["stream"] else {})

    def count(self, tokens: int) -> JSON:
        return {"inputTokens": tokens}

    def frame(self, kind: str, data: bytes) -> bytes:
        if kind != "error":
            return _aws_frame("event", "chunk", {"bytes": base64.b64encode(data).decode()})
        error = decode(data)["error"]
        name = _AWS_ERRORS.get(error["type"], "validationException")
        return _aws_frame("exception", name, {"message": error["message"]})


def _aws_frame(kind: str, name: str, payload: JSON) -> bytes:
    """AWS's event stream: two lengths and their checksum, headers (7 marks a string), payload, checksum of all."""
    fields = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f">B{len(key)}sBH", len(key), key.encode(), 7, len(value)) + value.encode()
        for key, value in fields.items()
    )
    data = encode(payload)
    lengths = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    frame = lengths + zlib.crc32(lengths).to_bytes(4) + headers + data
    return frame + zlib.crc32(frame).to_bytes(4)


def platform_at(path: str) -> Platform | None:
    for platform in (Foundry, Platform, Vertex, Bedrock):
        if route := platform.path.fullmatch(path):
            return platform(route)
    return None
