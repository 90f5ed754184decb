"""FakeAPI: each request that the API would accept takes the script's next step, and no other request takes one."""

import asyncio
import inspect
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Self

from aiohttp import web

from ..wire.json import JSON
from . import responses
from .model import Model, Prompt, Refused
from .platforms import Platform, Request, platform_at
from .script import Error, Raw, Reply, Step, error, spelled_out
from .server import Response, Server


class FakeAPI:
    """A Messages API on loopback that answers from a script and refuses what the real one refuses.

        with FakeAPI([call("get_weather", location="Oslo"), "Cold."]) as api:
            Agent("claude-sonnet-5-6", tools=[get_weather], base_url=api.url).run_sync("How is Oslo?")

    Leaving the block raises `AssertionError` if the script had too few steps or too many.

    Args:
        script: One step for each request, or one function that makes a step from each request's body.
        context_window: Longer prompts, in tokens, are refused.
        port: By default a free one.
    """

    def __init__(
        self,
        script: Iterable[Step] | Callable[[JSON], "Step | Awaitable[Step]"],
        *,
        context_window: int | None = None,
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
        platform = platform_at(http.path)
        if not platform or http.method != "POST":
            raise Refused(error(404, message=f"FakeAPI does not serve {http.method} {http.path}"))
        request = await self._receive(http, platform)
        prompt = Prompt(request, self._context_window)
        if request.counting:
            return responses.of_json(platform.count(prompt.tokens))
        step = await self._next_step(request.body)
        if isinstance(step, Error):
            return responses.of_error(step, request_id)
        if isinstance(step, Raw):
            return Response(step.status, {"content-type": step.content_type}, step.chunks)
        message = self._model.message(prompt, step)
        stream = bool(request.body.get("stream"))
        return responses.of_reply(step, message, platform, stream=stream, request_id=request_id)

    async def _receive(self, http: web.BaseRequest, platform: Platform) -> Request:
        headers = {name.lower(): ",".join(http.headers.getall(name)) for name in http.headers}
        try:
            request = platform.request(await http.clone(client_max_size=platform.max_bytes).read(), headers)
        except web.HTTPRequestEntityTooLarge:
            raise Refused(error(413, message=f"Request exceeds the maximum of {platform.max_bytes} bytes.")) from None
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
