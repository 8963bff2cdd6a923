"""The code blocks of the manual, for the tests that run them."""

import re
import shlex
from pathlib import Path

import commands

ROOT = Path(__file__).parents[2]


def fence(language):
    return re.compile(rf"^```{language}\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code(page, language):
    """All the blocks of that language in docs/`page`, joined."""
    blocks = fence(language).findall((ROOT / "docs" / page).read_text())
    assert blocks, f"{page} has no {language} block"
    return "".join(blocks)


def run_commands(*pages, env=None):
    """Runs those pages' shell blocks as one script, with this interpreter's package as the `epifuse` command."""
    prologue = f'epifuse() {{ {shlex.join(commands.EPIFUSE)} "$@"; }}\n'
    script = "".join(code(page, "sh") for page in pages)
    commands.run("bash", "-ec", prologue + script, env=env)
