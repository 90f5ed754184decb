"""FakeAPI: each request that the API would accept takes the script's next step, and no other request takes one."""

import asyncio
import inspect
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Self

from aiohttp import web

from ..wire.json import JSON, encode
from . import batches, responses
from .buckets import Buckets, RateLimits
from .model import Model, Prompt, Refused
from .platforms import Platform, Request, platform_at
from .script import Error, Pause, Raw, Reply, Step, error, spelled_out
from .server import Response, Server


class FakeAPI:
    """A Messages API on loopback that answers from a script and refuses what the real one refuses.

        with FakeAPI([call("get_weather", location="Oslo"), "Cold."]) as api:
            Agent("claude-sonnet-5-6", tools=[get_weather], base_url=api.url).run_sync("How is Oslo?")

    Leaving the block raises `AssertionError` if the script had too few steps or too many.

    Args:
        script: One step for each request, or one function that makes a step from each request's body.
        context_window: Longer prompts, in tokens, are refused.
        rate_limits: The `requests`, `input_tokens` and `output_tokens` that each model allows in `seconds` (60).
        port: By default a free one.
    """

    def __init__(
        self,
        script: Iterable[Step] | Callable[[JSON], "Step | Awaitable[Step]"],
        *,
        context_window: int | None = None,
        rate_limits: RateLimits | None = None,
        port: int = 0,
    ) -> None:
        if isinstance(script, str | dict) or not (callable(script) or isinstance(script, Iterable)):
            raise TypeError('a script is a list of steps, as in FakeAPI(["Hello."]), or one function')
        self.requests: list[JSON] = []
        """The body of each request for a message, refused ones too."""
        self.headers: list[dict[str, str]] = []
        """The headers of each of `requests`, with names in lower case."""
        self.refused: list[str] = []
        """The message of each refusal that was not in the script."""
        self._batches = batches.Batches(self._batch_result)
        self.batches: list[list[JSON]] = self._batches.created
        """The requests of each batch, with their `custom_id` and `params`."""
        self._buckets = Buckets(rate_limits or {})
        self._always = script if callable(script) else None
        self._steps = deque(() if callable(script) else (s if callable(s) else spelled_out(s) for s in script))
        self._length = len(self._steps)
        self._context_window = context_window
        self._port = port
        self._model = Model()
        self._request_numbers = itertools.count(1)
        self._failure: BaseException | None = None
        self._server: Server | None = None

    @property
    def url(self) -> str:
        """The `base_url` for a client."""
        if not self._port:
            raise RuntimeError("FakeAPI has no address before it starts; use `with FakeAPI(script) as api:`")
        return f"http://127.0.0.1:{self._port}"

    def __enter__(self) -> Self:
        self._server = Server(self._respond, self._port)
        self._port = self._server.port
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._server:
            self._server.close()
            self._server = None
        if kind is None and self._failure:
            raise self._failure
        if kind is None and self._steps:
            refusals = f" The last refusal was: {self.refused[-1]}" if self.refused else ""
            raise AssertionError(
                f"FakeAPI's script has unused steps: {len(self._steps)} of {self._length}, "
                f"starting with {self._steps[0]!r:.300}.{refusals}"
            )

    async def _respond(self, http: web.BaseRequest) -> Response:
        request_id = f"req_{next(self._request_numbers):08}"
        try:
            response = await self._answer(http, request_id)
        except Refused as refusal:
            self.refused.append(refusal.error.message)
            response = responses.of_error(replace(refusal.error, headers={"x-should-retry": "false"}), request_id)
        return replace(response, headers={"request-id": request_id, **response.headers})

    async def _answer(self, http: web.BaseRequest, request_id: str) -> Response:
        headers = {name.lower(): ",".join(http.headers.getall(name)) for name in http.headers}
        if route := batches.PATH.fullmatch(http.path):
            return self._batches.respond(http, route, headers, await _read(http, batches.MAX_BYTES))
        platform = platform_at(http.path)
        if not platform or http.method != "POST":
            raise Refused(error(404, message=f"FakeAPI does not serve {http.method} {http.path}"))
        request = self._receive(platform, await _read(http, platform.max_bytes), headers)
        prompt = Prompt(request, self._context_window)
        if request.counting:
            return responses.of_json(platform.count(prompt.tokens))
        response = await self._message(prompt, platform, request_id)
        return replace(response, headers={**self._buckets.headers(prompt), **response.headers})

    async def _message(self, prompt: Prompt, platform: Platform, request_id: str) -> Response:
        taken = self._buckets.admit(prompt)
        if isinstance(taken, Error):
            self.refused.append(taken.message)
            return responses.of_error(taken, request_id)
        step = prompt.summary or await self._next_step(prompt.body)
        if isinstance(step, Error):
            return responses.of_error(step, request_id)
        if isinstance(step, Raw):
            return Response(step.status, {"content-type": step.content_type}, step.chunks)
        message = self._model.message(prompt, step)
        self._buckets.settle(prompt, taken, message["usage"])
        stream = bool(prompt.body.get("stream"))
        return responses.of_reply(step, message, platform, stream=stream, request_id=request_id)

    async def _batch_result(self, params: JSON, headers: dict[str, str]) -> JSON:
        platform = platform_at("/v1/messages")
        assert platform
        try:
            prompt = Prompt(self._receive(platform, encode(params), headers), self._context_window)
            batches.check(params)
            step = prompt.summary or await self._next_step(prompt.body)
        except Refused as refusal:
            self.refused.append(refusal.error.message)
            step = refusal.error
        if not isinstance(step, Reply) or step.fault:
            return batches.failed(step)
        await asyncio.sleep(sum(block.seconds for block in step.blocks if isinstance(block, Pause)))
        message = self._model.message(prompt, step)
        return {"type": "succeeded", "message": message | {"usage": message["usage"] | {"service_tier": "batch"}}}

    def _receive(self, platform: Platform, data: bytes, headers: dict[str, str]) -> Request:
        try:
            request = platform.request(data, headers)
        except (ValueError, RecursionError) as invalid:
            raise Refused(error(400, message=f"The request body is not valid: {invalid}")) from None
        if not request.counting:
            self.requests.append(request.body)
            self.headers.append(headers)
        return request

    async def _next_step(self, body: JSON) -> Reply | Error | Raw:
        try:
            if not (self._always or self._steps):
                raise AssertionError(
                    f"FakeAPI's script was overrun: a request came after all its {self._length} steps were used. "
                    f"It ends with {body['messages'][-1]!r:.300}"
                )
            step: object = self._always or self._steps.popleft()
            while callable(step):
                step = step(body)
                if inspect.isawaitable(step):
                    step = await step
            return spelled_out(step)
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as failure:  # pytest.fail() raises no Exception.
            self._failure = self._failure or failure
            raise Refused(error(400, message=f"{type(failure).__name__} in the script: {failure}")) from None


async def _read(http: web.BaseRequest, max_bytes: int) -> bytes:
    try:
        return await http.clone(client_max_size=max_bytes).read()
    except web.HTTPRequestEntityTooLarge:
        raise Refused(error(413, message=f"Request exceeds the maximum of {max_bytes} bytes.")) from None
