"""An agent's settings, in the form that the loop uses."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..limits import Limits
from ..tools.call import Hooks
from ..tools.tool import Tools
from ..transport.base import Sender
from ..wire.json import JSON
from ..wire.request import Prefix
from .purse import Purse

if TYPE_CHECKING:
    from ..journal.store import Store
    from ..tools.output import Output


@dataclass(frozen=True, slots=True, repr=False)
class Plan:
    prefix: Prefix
    tools: Tools
    tool_choice: JSON | None
    output: "Output[Any] | None"
    hooks: Hooks
    limits: Limits
    transport: Sender
    store: "Store | None"
    purse: Purse | None = None
    refused: set[str] = field(default_factory=set)
    """Features that the model table allowed and the API did not, so that later runs do not try them again."""
