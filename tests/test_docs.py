"""The manual's examples run, its links lead somewhere, and it names every command and option."""

import re
import shlex

import pytest
from streamblr.cli.main import streamblr as group
from support import FLIGHTS, ROOT, run

import streamblr

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(sh|python|text)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```(sh|python)", page.read_text())], ids=lambda page: page.name
)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/flights").symlink_to(FLIGHTS)
    monkeypatch.chdir(tmp_path)
    namespace, printed = {"__name__": "example"}, ""
    for language, code in EXAMPLE.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "sh":
            commands = [shlex.split(line.rpartition(" && ")[2]) for line in code.splitlines()]
            assert all(command[0] == "streamblr" for command in commands)
            printed = "".join(run(*command[1:]).stdout for command in commands)
        elif printed:  # how many digits agree depends on the processor
            assert {line for line in code.splitlines() if not line.startswith(("...", "Digits"))} <= set(
                printed.splitlines()
            )


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_names_everything():
    text = (ROOT / "docs/reference.md").read_text()
    for name, command in group.commands.items():
        assert f"streamblr {name} " in text
        for option in command.params:
            assert option.param_type_name == "argument" or option.opts[0] in text
    for name in streamblr.__all__:
        assert f"`{name}" in text
