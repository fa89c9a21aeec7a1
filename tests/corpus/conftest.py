import io
from collections import Counter

import pytest

from chiscope.store.corpus import formats
from tests.drawing import force_regime


@pytest.fixture(params=["whole", "stretches", "visits"])
def regime(request, monkeypatch):
    force_regime(monkeypatch, request.param)
    return request.param


@pytest.fixture
def bytes_read(monkeypatch):
    """Counts what is read from each corpus file."""
    counts = Counter()

    class Counted(io.FileIO):
        def readinto(self, buffer):
            count = super().readinto(buffer)
            counts[self.name] += count
            return count

    monkeypatch.setattr(formats, "open_file", lambda _, path, *__: io.BufferedReader(Counted(path)))
    return counts
