"""The pytest plugin. While a test has the fixture, every request of an agent or an SDK client goes to one of its fakes.

Until a test asks for the fixture, this imports nothing of toolturn and adds no hook.
"""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .api import FakeAPI


@pytest.fixture
def fake_api(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[..., "FakeAPI"]]:
    """`fake_api(script)` starts a FakeAPI for this test. Agents and SDK clients talk to it, whenever they were made."""
    from ..transport.base import forget_rate_limits
    from .api import FakeAPI

    def start(script: Any, **options: Any) -> FakeAPI:
        api = running.enter_context(FakeAPI(script, **options))
        fakes.append(api.url)
        forget_rate_limits()  # An agent's are kept by its own address, whichever fake answered.
        monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
        return api

    def address(own: str) -> str:
        if not fakes:
            raise AssertionError("Call fake_api(script) before the first request.")
        return own if own in fakes else fakes[-1]

    class Check:
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_call(self) -> Generator[None, None, None]:
            with running:  # Left to teardown, a test with unused steps would be counted as passed.
                return (yield)

    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    monkeypatch.setenv("no_proxy", f"{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))},127.0.0.1")
    _divert(monkeypatch, address)
    fakes: list[str] = []
    running, check = contextlib.ExitStack(), Check()
    request.config.pluginmanager.register(check)
    yield start
    request.config.pluginmanager.unregister(check)
    with contextlib.suppress(AssertionError):  # Still running only if the test was skipped or its setup failed.
        running.close()


def _divert(monkeypatch: pytest.MonkeyPatch, address: Callable[[str], str]) -> None:
    """The environment is not enough: an agent or client that was made at import has read it already."""
    from anthropic._base_client import BaseClient

    from ..transport.direct import Direct

    http, build = Direct.http, BaseClient._build_request

    def direct(self: Direct, *arguments: Any) -> Any:
        url = address(own := str(self.base.origin()))
        return http(self if url == own else Direct(url, "dummy", {}), *arguments)

    def sdk(self: Any, *arguments: Any, **options: Any) -> Any:
        request = build(self, *arguments, **options)
        url = address(own := f"{request.url.scheme}://{request.url.netloc.decode()}")
        if url != own:
            request.url = type(request.url)(url + request.url.raw_path.decode())
            keys = {name: "dummy" for name in ("x-api-key", "api-key") if name in request.headers}
            request.headers.update(keys | {"authorization": "Bearer dummy", "host": request.url.netloc.decode()})
        return request

    monkeypatch.setattr(Direct, "http", direct)
    monkeypatch.setattr(BaseClient, "_build_request", sdk)
