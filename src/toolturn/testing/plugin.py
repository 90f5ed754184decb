"""The pytest plugin. Until a test asks for the fixture, it imports nothing of toolturn and adds no hook."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .api import FakeAPI


@pytest.fixture
def fake_api(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[..., "FakeAPI"]]:
    """`fake_api(script)` starts a FakeAPI for this test. Agents and SDK clients made from then on talk to it."""
    from .api import FakeAPI

    def start(script: Any, **options: Any) -> FakeAPI:
        api = running.enter_context(FakeAPI(script, **options))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        return api

    class Check:
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_call(self) -> Generator[None, None, None]:
            with running:  # Left to teardown, a test with unused steps would be counted as passed.
                return (yield)

    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        monkeypatch.delenv(name)
    running, check = contextlib.ExitStack(), Check()
    request.config.pluginmanager.register(check)
    yield start
    request.config.pluginmanager.unregister(check)
    with contextlib.suppress(AssertionError):  # Still running only if the test was skipped or its setup failed.
        running.close()
