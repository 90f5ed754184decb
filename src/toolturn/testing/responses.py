"""What goes on the wire for a step, faults included. A response is plain data, which the server plays."""

import math
from collections.abc import Iterator

from ..wire.json import JSON, encode
from . import events
from .platforms import Platform
from .script import Error, Pause, Reply
from .server import Part, Response

_JSON = {"content-type": "application/json"}
_PAGE = b"<html>\r\n<head><title>502 Bad Gateway</title></head>\r\n<body><h1>Bad Gateway</h1></body>\r\n</html>\r\n\r\n"
_MALFORMED = b'{"type":"content_block_delta","index":0,"delta":{"type":"te'
_ENDINGS: dict[object, list[Part]] = {
    "drop": [Pause(0.01), None],  # Some clients discard what they have not yet read once the connection is lost.
    "stall": [Pause(math.inf)],
    "html": [_PAGE],
}


def of_json(value: JSON) -> Response:
    return Response(200, _JSON, [encode(value)])


def of_error(error: Error, request_id: str) -> Response:
    return Response(error.status, {**_JSON, **error.headers}, [encode(error.body() | {"request_id": request_id})])


def of_reply(reply: Reply, message: JSON, platform: Platform, *, stream: bool, request_id: str) -> Response:
    if not reply.blocks and reply.fault in ("drop", "stall", "html"):  # The request never got as far as the model.
        return Response(200, {"content-type": "text/html"}, _ENDINGS[reply.fault])
    if stream:
        return Response(200, {"content-type": platform.stream_type}, _streamed(reply, message, platform))
    pauses = [block for block in reply.blocks if isinstance(block, Pause)]
    if isinstance(reply.fault, Error):
        failure = of_error(reply.fault, request_id)
        return Response(failure.status, failure.headers, [*pauses, *failure.parts])
    data = encode(message)
    sent = data[: len(data) // 2] if reply.fault else data
    return Response(200, _JSON, [*pauses, sent, *_ENDINGS.get(reply.fault, ())])


def _streamed(reply: Reply, message: JSON, platform: Platform) -> Iterator[Part]:
    def frame(event: JSON) -> bytes:
        return platform.frame(event["type"], encode(event))

    ready = [frame(events.opening(message)), frame({"type": "ping"})]  # All up to a pause is one write.
    for event in events.content(message, reply.blocks):
        if isinstance(event, Pause):
            yield from (b"".join(ready), event)
            ready = []
        else:
            ready.append(frame(event))
    if reply.fault == "malformed":  # The stream then ends well, so a client that skips the event is found out.
        ready.append(platform.frame("content_block_delta", _MALFORMED))
    if reply.fault in (None, "malformed"):
        ready += map(frame, events.closing(message))
    if isinstance(reply.fault, Error):
        yield b"".join([*ready, frame(reply.fault.body())])
    else:
        yield from (b"".join(ready), *_ENDINGS.get(reply.fault, ()))
