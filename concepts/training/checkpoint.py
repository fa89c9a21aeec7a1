"""A checkpoint: SAELens's own files and where training stands, in one archive.

One file is replaced whole on any storage, and the archive's checksums show damage.
"""

import io
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from pydantic import TypeAdapter

from chiscope.capture.settings import HookCalibration
from chiscope.concepts.training.plateau import Measurement
from chiscope.configs.errors import first_line
from chiscope.store.folder import DamagedFile, Folder

_STATE = "state.json"


@dataclass
class State:
    calibration: HookCalibration
    history: list[Measurement] = field(default_factory=list)
    fill: int = 0
    served: int = 0
    """With `fill`, where the feed is."""


_ADAPTER: TypeAdapter[Any] = TypeAdapter(State)


class Saves(Protocol):
    def save(self, folder: Path) -> None: ...


def write_checkpoint(folder: Folder, name: str, learner: Saves, state: State) -> None:
    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(content, "w") as archive:
        learner.save(Path(scratch))
        Folder(scratch).write_json(_STATE, _ADAPTER.dump_python(state, mode="json"))
        for path in Path(scratch).iterdir():
            archive.write(path, path.name)
    folder.write(name, content.getbuffer())


def unpack_checkpoint(folder: Folder, name: str, into: Path) -> State:
    try:
        with zipfile.ZipFile(io.BytesIO(folder.read(name))) as archive:
            archive.extractall(into)
    except zipfile.BadZipFile as error:
        raise DamagedFile(f"{folder.url(name)} is damaged: {first_line(error)}.", name) from None
    state: State = _ADAPTER.validate_python(Folder(into).read_json(_STATE))
    return state
