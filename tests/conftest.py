import gzip
import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
    del os.environ[name]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    """Reads a file of the outside corpus by name, or skips the test."""
    folder = os.environ.get("TOOLTURN_CORPUS")
    if not folder:
        pytest.skip("TOOLTURN_CORPUS is not set")

    def read(name):
        with gzip.open(Path(folder) / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    return read
