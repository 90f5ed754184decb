"""The tools of MCP servers as `Tool`s, and a `Toolbox` as an MCP server."""

try:
    from mcp import ConnectionClosedError as _  # noqa: F401  Versions that are too old lack this name.
except ImportError as error:
    raise ImportError("toolturn.mcp needs the mcp package, 2.4 or later: pip install 'toolturn[mcp]'") from error

from .connection import Connection, connect, connect_all
from .link import ServerError
from .serving import as_server, serve

__all__ = ["Connection", "ServerError", "as_server", "connect", "connect_all", "serve"]
