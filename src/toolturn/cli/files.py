"""A command's output file is replaced whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..errors import UsageError


@contextlib.contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` once it is whole and on disk. By default it keeps the permissions."""
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{real.name[:100]}.{os.urandom(4).hex()}")
    mode = mode or (real.stat().st_mode if real.exists() else None)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if mode else 0o666)) as file:
            if mode:
                draft.chmod(mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(real)
    except OSError as error:
        raise UsageError(f"{path} cannot be written ({error.strerror}); give another place with -o.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
