"""The layout of a run folder, and the proof that every machine sees the same one."""

import os
import socket
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder

MARKER, STUDY = "chiscope.json", "run"
ENTRIES = (
    *(MARKER, "run.json", "plan.json", "status.json", "report.html"),
    *("calibrations/", "dictionaries/", "surveys/", "texts/", "records/", "nll/"),
    *("folds/", "peaks/", "fits/", "sums/", "results/", "tables/", "figures/"),
    *("answers/", "windows/"),
)
"""All that a study writes into an `output`."""


def own_paths(folder: Folder, entries: Sequence[str] = ENTRIES) -> tuple[str, ...]:
    """What a corpus leaves out if the output lies inside it."""
    return tuple(f"{folder.root}/{name}" for name in entries)


def command_of(folder: Folder) -> str | None:
    """The command whose output a folder is."""
    return folder.read_json(MARKER).get("command", STUDY) if folder.exists(MARKER) else None


def output_folder(url: str, command: str = STUDY) -> Folder:
    """A folder has one journal and one status, so it serves one command."""
    folder = Folder(url)
    if (other := command_of(folder)) not in (None, command):
        raise UserError(
            f"output: {folder.url()} is an output of `chiscope {other}`. Choose another."
        )
    is_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if is_job and folder.is_local and "working_dir_files" in folder.root:
        raise UserError(
            f"output: inside a Ray job, {url} lies in Ray's temporary folder and would be lost. "
            "Give an absolute path on a shared mount, or a URL such as s3://bucket/run."
        )
    return folder


@dataclass(frozen=True)
class Output:
    """A run folder, as the driver saw it."""

    folder: Folder
    id: str

    @classmethod
    def claim(cls, folder: Folder, entries: Sequence[str] = ENTRIES, command: str = STUDY) -> Self:
        """Marks the folder as a run's, unless that would later overwrite someone's files."""
        if not folder.exists(MARKER):
            taken = [name for name in entries if folder.exists(name.rstrip("/"))]
            if taken and not folder.exists(MARKER):  # another driver may just have claimed it
                raise UserError(
                    f"{folder.url(taken[0])} exists, and is not chiscope's. "
                    "Choose another `output`."
                )
            folder.write_json(MARKER, {"id": uuid.uuid4().hex, "command": command}, once=True)
        return cls(folder, folder.read_json(MARKER)["id"])

    def open(self) -> Folder:
        """The folder, once it is certain that this machine reads the same one as the driver."""
        if not self.folder.exists(MARKER) or self.folder.read_json(MARKER)["id"] != self.id:
            raise UserError(
                f"output: the machine {socket.gethostname()} does not see the driver's "
                f"{self.folder.url()}. On several machines, use a shared mount or object storage."
            )
        return self.folder
