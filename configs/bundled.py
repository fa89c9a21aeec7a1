"""Where the files that ship with chiscope are."""

from pathlib import Path

PREFIX = "chiscope:"
"""Marks a bundled SAE or corpus in a study."""

_HERE = Path(__file__).parent
SAES = {PREFIX + path.name: path for path in sorted(_HERE.glob("saes/*"))}
STANDARD_LIBRARY = PREFIX + "python-stdlib"


def configs_of(command: str) -> dict[str, Path]:
    """The bundled configs of a command, by name. Those of `run` are studies."""
    folder = "studies" if command == "run" else f"jobs/{command}"
    return {path.stem: path for path in sorted(_HERE.glob(f"{folder}/*.yaml"))}


def calibration_texts() -> list[str]:
    """A few short documents in different genres."""
    return (_HERE / "calibration.txt").read_text("utf-8").strip().split("\n\n====\n\n")
