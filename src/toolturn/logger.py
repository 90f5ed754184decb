"""The `toolturn` logger. Text from a model or a tool cannot forge a line in it, or send a terminal a command."""

import logging

logger = logging.getLogger("toolturn")


def spelt_out(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _stays_text(record: logging.LogRecord) -> bool:
    """A message is one line, and its traceback is indented: an exception can repeat whatever a model wrote."""
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = spelt_out(message), ()
    if record.exc_info:
        lines = logging.Formatter().formatException(record.exc_info).split("\n")
        record.exc_text = "\n".join(f"  | {spelt_out(line)}" for line in lines)
    return True


for _name in ("toolturn", "toolturn.mcp"):  # A logger's filters do not see its children's records.
    logging.getLogger(_name).addFilter(_stays_text)
