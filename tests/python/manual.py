"""The code blocks of the manual, for the tests that run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def fence(language):
    return re.compile(rf"^```{language}\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code(page, language):
    """All the blocks of that language in docs/`page`, joined."""
    blocks = fence(language).findall((ROOT / "docs" / page).read_text())
    assert blocks, f"{page} has no {language} block"
    return "".join(blocks)
