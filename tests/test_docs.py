"""The references in the manual say what the code does."""

import re

import click

from extproc.cli.serve import serve
from extproc.telemetry.metrics import LABEL_VALUES
from tests.support import ROOT
from tests.support.fleets import Bench

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
OPERATIONS, CONFIGURATION = (PAGES[ROOT / f"docs/{name}.md"] for name in ("operations", "configuration"))
SOURCE = "".join(path.read_text() for path in (ROOT / "extproc").rglob("*.py"))


def flag_rows():
    options = [each for each in serve.params if isinstance(each, click.Option)]
    return [f"| `{each.opts[0]} {each.metavar}` | {each.help} |" for each in options]


def section(page, title):
    return page.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def test_the_flag_reference_is_the_help():
    assert [line for line in CONFIGURATION.splitlines() if line.startswith("| `--")] == flag_rows()


def test_the_metric_reference_has_every_metric_with_its_labels_and_no_page_names_another():
    bench, actual = Bench(), {}
    bench.checks.report("any", None)
    bench.metrics.registry.register(bench.state())
    for family in bench.metrics.registry.collect():
        if family.name.startswith("kvpick_"):
            name = family.name + "_total" * (family.type == "counter")
            actual[name] = {label for sample in family.samples for label in sample.labels} - {"le"}
            assert re.fullmatch(r"[a-z]+(_[a-z]+)+", name)
            assert name.endswith("_seconds") == (family.type == "histogram")
    rows = [line.split("|") for line in section(OPERATIONS, "Metrics").splitlines() if line.startswith("| `")]
    assert {name: set(re.findall(r"\w+", row[2])) for row in rows for name in re.findall(r"\w+", row[1])} == actual
    assert set(re.findall(r"\bkvpick_\w+", "".join(PAGES.values()))) == actual.keys()


def test_every_check_and_every_reason_for_a_fall_back_is_described():
    checks = set(re.findall(r'report\(\s*"([\w-]+)"', SOURCE))
    rows = [line.split("|")[1] for line in section(OPERATIONS, "Checks").splitlines() if line.startswith("| `")]
    assert set(re.findall(r"[\w-]+", " ".join(rows))) == checks
    assert set(re.findall(r'TokenizeError\(\s*"([\w-]+)"', SOURCE)) <= set(LABEL_VALUES["fallbacks"])
    assert [each for each in LABEL_VALUES["fallbacks"] if f"`{each}`" not in OPERATIONS + CONFIGURATION] == []


def test_every_link_leads_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            page = (path.parent / target).resolve() if target else path
            assert page.exists(), (path.name, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles], anchor
