"""The code in the README and the docs runs, and the docs keep up with the code."""

import re
import shlex
from dataclasses import fields

import pytest
from kit import TESTS, write

import instep
from instep.core.settings import Settings

PAGES = [TESTS.parent / "README.md", *sorted((TESTS.parent / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, main):
    namespace = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), namespace)
        if named := re.match(r"# (\w+\.py)\n", code):
            write(named[1], code)
    for config in blocks(page, "yaml"):
        write("conf/experiment/mine.yaml", config)
    for line in re.findall(r"^instep (.*)", "".join(blocks(page, "sh")), re.MULTILINE):
        command, *words = shlex.split(line)
        quick = ["trainer.max_steps=1", "trainer.limit_val_batches=1", "trainer.accelerator=cpu", "verify_steps=1"]
        if command in ("compare", "export"):
            main(command, *words)
        elif command == "plan":
            assert "fits" in main(command, *words, "--only").out.splitlines()[-1]
        elif command in ("resume", "test") and "=" not in words[0]:
            main(command, *words, *quick)
        elif command in ("fit", "test", "verify", "predict") and "--multirun" not in words:
            overrides = [word for word in words if word not in ("--config-dir", "conf")]
            config = instep.compose([*overrides, *quick], "conf" if "conf" in words else None)
            if config.strategy.get("compile"):
                config.strategy.compile = {"backend": "eager"}
            assert instep.run(config, command).folder.is_dir()
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_every_trainer_argument_is_in_the_docs_and_the_config():
    page, config = (TESTS.parent / "docs/trainer.md").read_text(), instep.compose()
    for field in fields(Settings):
        assert f"`{field.name}" in page
        assert field.name in config.trainer or field.name in config
