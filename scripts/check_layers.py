"""Fails if the modules of a crate use each other in a circle, as files or as folders.

usage: python3 scripts/check_layers.py CRATE...
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Name = tuple[str, ...]

USE = re.compile(r"^\s*(pub\S* )?use ([^;]+);", re.MULTILINE)


def expand(tree: str) -> Iterator[str]:
    """The paths that a `use` names, with its braces multiplied out."""
    if inner := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = ",".join(inner[1] + name for name in inner[2].split(",") if name)
        yield from expand(tree[: inner.start()] + paths + tree[inner.end() :])
    else:
        yield from tree.split(",")


def read(crate: Path) -> dict[Name, str]:
    """Each module's code, without comments and tests."""
    modules = {}
    for file in (crate / "src").rglob("*.rs"):
        parts = file.relative_to(crate / "src").with_suffix("").parts
        code = re.sub(r"//.*|#\[cfg\(test\)\]\nmod \w+ \{[\s\S]*", "", file.read_text())
        if parts[-1] not in ("main", "tests"):
            modules[tuple(part for part in parts if part not in ("lib", "mod"))] = code
    return modules


def imports(code: str, is_public: bool) -> Iterator[str]:
    for use in USE.finditer(code):
        if bool(use[1]) == is_public:
            yield from expand(re.sub(r"\s+as\s+\w+|\s", "", use[2]))


def resolve(modules: dict[Name, str], at: Name, path: str) -> Name:
    """The module that defines `path`, as seen from the module `at`."""
    for word in path.split("::"):
        if word in ("crate", "super", "self"):
            at = {"crate": (), "super": at[:-1], "self": at}[word]
        elif (*at, word) in modules:
            at = (*at, word)
        else:
            exports = (it for it in imports(modules[at], True) if it.endswith(f"::{word}"))
            export = next(exports, None)
            return resolve(modules, at, export) if export and export != path else at
    return at


def circle(crate: Path) -> list[str]:
    modules = read(crate)
    uses: dict[Name, set[Name]] = defaultdict(set)
    for user, code in modules.items():
        inline = re.findall(r"\b\w+(?:::\w+)+", USE.sub("", code))
        for path in [*imports(code, False), *inline]:
            used = resolve(modules, user, path)
            # An edge joins two entries of one folder. A folder's own file is the entry `mod`.
            pairs = enumerate(zip((*user, "mod"), (*used, "mod")), start=1)
            if depth := next((depth for depth, (a, b) in pairs if a != b), None):
                uses[(*user, "mod")[:depth]].add((*used, "mod")[:depth])
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        return ["::".join(name) for name in reversed(error.args[1])]
    return []


if __name__ == "__main__":
    circles = {crate: circle(Path(crate)) for crate in sys.argv[1:]}
    found = [f"{crate}: {' uses '.join(names)}" for crate, names in circles.items() if names]
    sys.exit("\n".join(found) or None)
