"""The package as a whole: its wheel, its layers and its docs."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from chiscope.analysis.schemas import SCHEMAS
from chiscope.concepts.naming import schemas
from chiscope.configs.errors import UserError, require
from chiscope.configs.reference import reference
from tests.studies import ROOT

LAYERS = {"configs": 0, "store": 1, "cluster": 3, "cli": 4}
LAYERS |= dict.fromkeys(("analysis", "capture", "concepts", "report", "rollouts"), 2)
FILES = [
    path.relative_to(ROOT)
    for package in LAYERS
    for path in (ROOT / package).rglob("*.*")
    if "__pycache__" not in path.parts
]


def test_the_wheel_has_every_file(tmp_path):
    for package in LAYERS:
        shutil.copytree(ROOT / package, tmp_path / package)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist())
    assert {f"chiscope/{path}" for path in FILES} <= names


def test_imports_point_down_and_only_the_cluster_imports_ray():
    for path in (path for path in FILES if path.suffix == ".py"):
        for node in ast.walk(ast.parse((ROOT / path).read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                top, *below = (getattr(node, "module", None) or node.names[0].name).split(".")
                assert top != "ray" or path.parts[0] == "cluster", path
                if top == "chiscope" and below[0] != path.parts[0]:
                    assert LAYERS[below[0]] <= LAYERS[path.parts[0]], path


def words_in(*pages):
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    return {word for code in re.findall("`[^`\n]+`", text) for word in re.findall(r"\w+", code)}


def test_the_docs_name_every_table_and_column():
    for own, pages in ((SCHEMAS, ["methods.md", "tables.md"]), (schemas.SCHEMAS, ["naming.md"])):
        names = {name for table, schema in own.items() for name in (table, *schema.names)}
        assert not names - words_in(*pages)


def test_the_study_reference_is_what_the_schema_gives():
    assert (ROOT / "docs/reference.md").read_text() == reference(), "run: make docs"


def test_the_docs_link_to_files_that_exist():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = Path(page.parent, name or page.name)
            assert target.exists(), (page, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, name, anchor)


def test_a_missing_extra_comes_with_the_command_that_installs_it():
    with pytest.raises(UserError, match=r"absent is not .* pip install 'blingfire>=.* 'umap-learn"):
        require("atlas", "json", "absent")


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_launcher_files_fit_rays_schema(cloud):
    import json

    import jsonschema
    import ray.autoscaler
    import yaml

    schema = json.loads(Path(ray.autoscaler.__file__).with_name("ray-schema.json").read_text())
    config = yaml.safe_load((ROOT / f"configs/clusters/{cloud}.yaml").read_text())
    jsonschema.validate(config, schema)
    assert config["available_node_types"]["gpu"]["min_workers"] == 0
