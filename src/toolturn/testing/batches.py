"""The Message Batches endpoints. A batch ends when each of its requests has a result, and lists them out of order."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec
from aiohttp import web

from ..wire.json import JSON, encode
from . import responses
from .model import Refused
from .script import Error, Raw, Reply, error
from .server import Response

PATH = re.compile(r"(?P<root>.*/v1/messages/batches)(?:/(?P<id>[^/]+)(?P<action>/results|/cancel)?)?")
MAX_BYTES = 256_000_000
_RESULTS = ("succeeded", "errored", "canceled", "expired")


class _Item(msgspec.Struct):
    custom_id: Annotated[str, msgspec.Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}\Z")]
    params: JSON


class _Body(msgspec.Struct):
    requests: Annotated[list[_Item], msgspec.Meta(min_length=1, max_length=100_000)]


class _Batch:
    def __init__(self, id: str, work: dict[str, asyncio.Task[JSON]]) -> None:
        self.id, self.work = id, work
        self.created = datetime.now(UTC)
        self.canceled: datetime | None = None
        self.ended: datetime | None = None

    def results(self) -> dict[str, JSON] | None:
        if not all(task.done() for task in self.work.values()):
            return None
        self.ended = self.ended or datetime.now(UTC)
        return {id: {"type": "canceled"} if task.cancelled() else task.result() for id, task in self.work.items()}

    def describe(self, root: str) -> JSON:
        results = self.results()
        counts = Counter(result["type"] for result in (results or {}).values())
        return {
            "id": self.id,
            "type": "message_batch",
            "processing_status": "ended" if results else "canceling" if self.canceled else "in_progress",
            "request_counts": {"processing": 0 if results else len(self.work)} | {k: counts[k] for k in _RESULTS},
            "created_at": self.created,
            "expires_at": self.created + timedelta(days=1),
            "cancel_initiated_at": self.canceled,
            "ended_at": self.ended,
            "archived_at": None,
            "results_url": results and f"{root}/{self.id}/results",
        }


class Batches:
    def __init__(self, result_of: Callable[[JSON, dict[str, str]], Awaitable[JSON]]) -> None:
        self.created: list[list[JSON]] = []
        self._result_of = result_of
        self._batches: dict[str, _Batch] = {}

    def respond(self, http: web.BaseRequest, route: re.Match[str], headers: dict[str, str], data: bytes) -> Response:
        root, batch = f"{http.scheme}://{http.host}{route['root']}", self._batches.get(route["id"])
        if route["id"] and not batch:
            raise Refused(error(404, message=f"There is no batch {route['id']}."))
        match http.method, batch, route["action"]:
            case "POST", None, None:
                return responses.of_json(self._create(data, headers).describe(root))
            case "GET", None, None:
                return responses.of_json(self._page(http, root))
            case "GET", _Batch() as batch, None:
                return responses.of_json(batch.describe(root))
            case "POST", _Batch() as batch, "/cancel":
                if [task for task in batch.work.values() if task.cancel()]:
                    batch.canceled = datetime.now(UTC)
                return responses.of_json(batch.describe(root))
            case "GET", _Batch() as batch, "/results":
                rows = [encode({"custom_id": id, "result": result}) + b"\n" for id, result in _ended(batch).items()]
                return Response(200, {"content-type": "application/binary"}, [b"".join(rows[1::2] + rows[::2][::-1])])
            case "DELETE", _Batch() as batch, None:
                _ended(batch)
                del self._batches[batch.id]
                return responses.of_json(
                    {"type": "message_batch_deleted", "id": batch.id, "message_batch_id": batch.id}
                )
        raise Refused(error(404, message=f"FakeAPI does not serve {http.method} {http.path}"))

    def _create(self, data: bytes, headers: dict[str, str]) -> _Batch:
        try:
            items = msgspec.json.decode(data, type=_Body).requests
        except (ValueError, RecursionError) as invalid:
            raise Refused(error(400, message=f"The request body is not valid: {invalid}")) from None
        if len({item.custom_id for item in items}) < len(items):
            raise Refused(error(400, message="requests: each custom_id must be unique within a batch."))
        self.created.append([msgspec.structs.asdict(item) for item in items])
        work = {item.custom_id: asyncio.ensure_future(self._result_of(item.params, headers)) for item in items}
        batch = _Batch(f"msgbatch_{len(self.created):08}", work)
        self._batches[batch.id] = batch
        return batch

    def _page(self, http: web.BaseRequest, root: str) -> JSON:
        limit, before, after = http.query.get("limit", "20"), http.query.get("before_id"), http.query.get("after_id")
        if not (limit.isdecimal() and 1 <= int(limit) <= 1000):
            raise Refused(error(400, message="limit: must be from 1 to 1000."))
        ids = [id for id in reversed(self._batches) if (not before or id > before) and (not after or id < after)]
        page = ids[-int(limit) :] if before else ids[: int(limit)]
        ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
        return {"data": [self._batches[id].describe(root) for id in page], "has_more": len(ids) > len(page), **ends}


def check(params: JSON) -> None:
    """What a request may have alone, but not in a batch."""
    if params.get("stream"):
        raise Refused(error(400, message="stream: streaming is not supported in a batch."))
    if params.get("max_tokens") == 0:
        raise Refused(error(400, message="max_tokens: must be above 0 in a batch."))
    if any(str(tool.get("type")).startswith("wait_") for tool in params.get("tools") or ()):
        raise Refused(error(400, message="tools: async tools are not supported in a batch."))


def failed(step: Reply | Error | Raw) -> JSON:
    """The result for a step that is no whole message."""
    fault = step.fault if isinstance(step, Reply) else step
    fault = fault if isinstance(fault, Error) else error(500)
    if fault.type in ("expired", "canceled"):
        return {"type": fault.type}
    return {"type": "errored", "error": fault.body() | {"request_id": None}}


def _ended(batch: _Batch) -> dict[str, JSON]:
    if results := batch.results():
        return results
    raise Refused(error(400, message=f"Batch {batch.id} has not ended yet."))
