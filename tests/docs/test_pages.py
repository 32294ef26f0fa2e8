import os
import re
import shutil
import sys
import tomllib
from contextlib import ExitStack
from types import ModuleType

import pytest

from posttrain import recipes
from posttrain.cli import main
from tests import hub
from tests.docs.pages import PAGES, ROOT, anchors, blocks, commands
from tests.ranks import PROCESSES
from tests.sandbox.edges import require_containers, temporary_home

# A real run takes minutes, so each is cut to one short step.
SHORTER = {
    "distill": ["--steps=1", "--batch-size=2", "--max-new-tokens=4"],
    "grpo": ["--steps=1", "--batch-size=2", "--group-size=2", "--max-new-tokens=4"],
    "eval": ["--samples=1", "--max-new-tokens=1"],
    "sft": ["--epochs=0.01", "--batch-size=2"],
}


def code_of(page):
    return [
        block
        for block in blocks(page)
        if block.language == "python" or (block.language == "sh" and commands(block.code))
    ]


def follow(page, folder, environment):
    """In a process of its own, as a reader would."""
    os.environ.update(environment)
    os.chdir(folder)
    program = sys.modules["__main__"] = ModuleType("__main__")
    recipes.demo = lambda *_: None  # it has a test of its own
    for language, line, code in code_of(page):
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), vars(program))
        else:
            for words in commands(code):
                main(words + SHORTER.get(words[0], []))


def case(page):
    """Real models take half a minute a page, so only the README's run every time."""
    is_slow = page.name != "README.md" and any("HuggingFaceTB/" in block.code for block in code_of(page))
    return pytest.param(page, marks=[pytest.mark.sweep] * is_slow, id=page.name)


@pytest.mark.download
@pytest.mark.parametrize("page", [case(page) for page in PAGES if code_of(page)])
def test_the_code_runs(page, tmp_path, tmp_path_factory):
    code = "".join(block.code for block in code_of(page))
    for name in set(re.findall(r"(?:HuggingFaceTB|ibm-granite)/[\w.-]+", code)):
        hub.download(name)
    (folder := tmp_path / "clone").mkdir()
    (folder / "examples").symlink_to(ROOT / "examples")
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)  # checkpoints of real models
        if re.search("sandbox|agents", code, re.IGNORECASE):
            require_containers()
            stack.enter_context(temporary_home(tmp_path / "home", tmp_path_factory))
        process = PROCESSES.Process(target=follow, args=(page, folder, dict(os.environ)))
        process.start()
        process.join()
    assert process.exitcode == 0


def test_toml_examples_are_settings(tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr(recipes, "distill", configs.append)
    for page in PAGES:
        for block in blocks(page):
            if block.language == "toml":
                (tmp_path / "run.toml").write_text(block.code)
                main(["distill", "--config", str(tmp_path / "run.toml")])
                assert configs[-1].teachers == tomllib.loads(block.code)["teachers"]
    assert configs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
