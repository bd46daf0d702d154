"""Write docs/rules/ from the rules' docstrings."""

from __future__ import annotations

from pathlib import Path

from nbmem.rules.catalogue import FAMILIES, catalogue
from nbmem.rules.pages import parts

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "rules"
GENERATED = "<!-- Generated from the rules' docstrings by `python scripts/dev.py docs`. -->"
INTRODUCTION = """\
A finding's severity is `error` (it failed, will fail, or gives wrong data), `warning` (waste or risk) or
`note` (worth knowing). The table gives each rule's usual one. `%nbmem explain RULE` shows a page in the
notebook, and `%config NbMem.ignore = ["RULE"]` silences a rule. In the examples, `# %%` starts a new cell."""


def pages() -> dict[str, str]:
    index = [GENERATED, "# Rules", INTRODUCTION]
    found = {}
    for family in FAMILIES:
        rows = ["| Rule | Severity | Finds |", "|---|---|---|"]
        for name, entry in catalogue().items():
            if entry.family == family:
                rows.append(f"| [{name}]({name}.md) | {entry.rule.severity} | {parts(name)[0].text} |")
                found[f"{name}.md"] = page(name)
        index += [f"## {family.capitalize()}", "\n".join(rows)]
    return {"README.md": "\n\n".join(index) + "\n", **found}


def page(name: str) -> str:
    blocks = [GENERATED, f"# {name}"]
    for title, text in parts(name):
        language = "text" if title == "Error text" else "ipython"
        blocks.append(text if title is None else f"## {title}\n\n```{language}\n{text}\n```")
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for filename, content in pages().items():
        (FOLDER / filename).write_text(content, encoding="utf-8", newline="\n")
