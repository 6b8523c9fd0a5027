"""The manual is true: its commands run and print what it shows, and its links lead somewhere."""

import re
import shutil

import pytest

from tests.support.processes import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def commands_of(page):
    """Each `$` line of a console block, with the lines that are shown below it."""
    blocks = "".join(re.findall(r"```console\n(.*?)```", page.read_text(), re.DOTALL))
    return [entry.splitlines() for entry in re.split(r"^\$ ", blocks, flags=re.MULTILINE)[1:]]


def squeezed(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.stem != "README")) for page in filter(commands_of, PAGES)],
    ids=lambda page: page.stem,
)
def test_the_commands_on_a_page(tmp_path, page):
    """Every process here is a new interpreter, as it is for a user."""
    folder = shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("out"))
    for command, *shown in commands_of(page):
        result = run("bash", "-c", command, cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"})
        printed = result.stdout + result.stderr
        assert result.returncode == command.endswith("# fails"), f"{command}\n{printed}"
        for part in "…".join(shown).split("…"):
            assert squeezed(part) in squeezed(printed), f"{command}\n{printed}"


def test_every_guide_has_commands():
    assert all(map(commands_of, guides := list(ROOT.glob("docs/guides/*.md")))) and guides


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_on_a_page(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], path


def test_the_rules_page_is_current(cli):
    assert (ROOT / "docs/reference/rules.md").read_text().endswith(cli("rules", "--format", "markdown").stdout)


def test_the_contributing_guide_quotes_whole_files():
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    quotations = re.findall(r"`([\w/]+\.py)`, whole:\n\n```python\n(.*?)```", guide, re.DOTALL)
    assert len(quotations) == guide.count("```python") >= 3
    for name, quoted in quotations:
        [path] = ROOT.glob(f"hf_sentinel/**/{name}")
        assert quoted == path.read_text(), name
