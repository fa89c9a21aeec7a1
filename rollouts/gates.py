"""A gate is a check before a long generation. Its report is stored, and a failure ends the run."""

from typing import Any, NamedTuple

from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder


class Report(NamedTuple):
    gate: str
    problem: str | None
    """Why it failed, and what to do."""
    measured: dict[str, Any]

    def enforce(self, folder: Folder, name: str) -> None:
        verdict = {"gate": self.gate, "passed": not self.problem, "problem": self.problem}
        folder.write_json(name, verdict | self.measured)
        if self.problem:
            raise UserError(
                f"The {self.gate} gate failed: {self.problem} Its report is {folder.url(name)}."
            )


def has_passed(folder: Folder, name: str) -> bool:
    return folder.exists(name) and bool(folder.read_json(name)["passed"])
