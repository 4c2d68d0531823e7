"""The steps of the release workflow that need no registry."""

import tomllib

import pytest
import yaml

from tests.support import ROOT, program
from tests.support.chart import CHART
from tests.support.command import run

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
MAKE = "make", "-C", ROOT, "--old-file=.tools/.installed"


@pytest.mark.parametrize(
    ("tag", "registry", "complaint"),
    [
        (f"v{VERSION}", "registry.example.com/team", None),
        ("v99.0.0", "registry.example.com/team", "pyproject.toml"),
        (f"v{VERSION}", "", "REGISTRY"),
    ],
)
async def test_a_release_needs_the_tag_of_the_package_and_a_registry(tag, registry, complaint, monkeypatch):
    steps = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text())["jobs"]["release"]["steps"]
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    status, _, errors = await run("bash", "-ec", steps[1]["run"], env={"TAG": tag, "REGISTRY": registry})
    assert status == bool(complaint)
    assert not complaint or complaint in errors


async def test_the_packaged_chart_installs_the_image_that_is_built_with_it(tmp_path):
    given = "REPOSITORY=registry.example.com/team/kvpick", "VERSION=7.8.9", f"DIST={tmp_path}"
    image = "registry.example.com/team/kvpick:7.8.9"
    assert f"--tag {image} " in (await run(*MAKE, "--dry-run", "image", *given))[1]
    status, _, errors = await run(*MAKE, "chart", *given)
    assert status == 0, errors
    _, out, _ = await run(program("helm"), "template", tmp_path / "kvpick-7.8.9.tgz", "-s", "templates/deployment.yaml")
    pod = yaml.safe_load(out)["spec"]["template"]["spec"]
    assert {each["image"] for each in pod["initContainers"] + pod["containers"]} == {image}


def test_the_chart_of_a_checkout_has_the_version_of_the_package():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION)
