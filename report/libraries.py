"""Files that other packages ship. Importing those packages would take seconds, or load torch."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from chiscope.report.payload import packed


def shipped(package: str, file: str) -> str:
    spec = find_spec(package)
    if not spec or not spec.origin:
        raise ModuleNotFoundError(f"No module named {package!r}")
    return (Path(spec.origin).parent / file).read_text("utf-8")


@cache
def page_libraries() -> dict[str, str]:
    """The scripts are packed like the data, which also keeps the HTML parser out of them."""
    return {
        "plotly": packed(shipped("plotly", "package_data/plotly.min.js").encode()),
        "datatables": packed(shipped("itables", "html/dt_bundle.js").encode()),
        "style": shipped("itables", "html/dt_bundle.css"),
    }
