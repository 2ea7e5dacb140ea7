#!/usr/bin/env python3
"""Compares the API of the published crates with the last release, through cargo-semver-checks.

A break passes only if one bullet under "Upgrade steps" in CHANGELOG.md names the crate and the
item, each in backticks. The exit status is 77 if the comparison cannot be made here.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

RELEASED = "88aea43"

ROOT = Path(__file__).resolve().parent.parent
TOOL = ROOT / ".deps/semver-checks/bin/cargo-semver-checks"
WORK = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "api"

# The start of a finding, as in "struct a::B, previously in" or "field c of struct B, previously in".
SUBJECT = re.compile(
    r"(?:(?:associated|constant|enum|field|function|macro|method|mod|static|struct|supertrait"
    r"|trait|type|union|variant) )*(\S+)(?: (?:in|of) (?:struct|trait|variant) (\S+))?",
    re.IGNORECASE,
)

Packages = dict[str, Any]


def published(workspace: Path) -> Packages:
    command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    packages = json.loads(subprocess.check_output(command, cwd=workspace))["packages"]
    return {package["name"]: package for package in packages if package["publish"] is None}


def document(workspace: Path, side: str) -> Packages:
    """Writes the rustdoc JSON of all published crates into WORK/side, with one build."""
    packages = published(workspace)
    selection = [f"--package={name}" for name in packages]
    env = os.environ | {
        "CARGO_TARGET_DIR": str(WORK),
        # The build scripts then look at no library, so the result is the same on every machine.
        "DOCS_RS": "1",
        "RUSTC_BOOTSTRAP": "1",
        "RUSTDOCFLAGS": "-Zunstable-options --output-format=json --cap-lints=allow "
        "--document-private-items --document-hidden-items",
    }
    # The sides share their built dependencies. Cargo would take one's own crates for the other's.
    for arguments in ["clean"], ["doc", "--no-deps", "--lib", "--features=nvshmem-sys/link"]:
        command = ["cargo", *arguments, "--quiet", "--locked", *selection]
        subprocess.run(command, cwd=workspace, env=env, check=True)
    shutil.rmtree(WORK / side, ignore_errors=True)
    (WORK / "doc").rename(WORK / side)
    return packages


def breaks(old: Any, new: Any) -> list[tuple[str, str]]:
    """Each item of a package that no longer serves as it did, with the reason."""
    if new is None:
        return [(old["name"], "the crate is no longer published")]
    found = [(name, "feature removed") for name in old["features"] if name not in new["features"]]
    crate = next(target["name"] for target in old["targets"] if target["kind"] == ["lib"])
    command = [str(TOOL), "semver-checks", "--release-type=minor", "--color=never"]
    command += [f"--{side}-rustdoc={WORK / side / crate}.json" for side in ("baseline", "current")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    failures = re.findall(
        r"^--- failure \w+: ([^\n]*) ---$.*?^Failed in:\n((?:  [^\n]*\n)+)",
        result.stdout,
        re.MULTILINE | re.DOTALL,
    )
    if result.returncode != (100 if failures else 0):
        sys.exit(f"check_api: cannot compare {old['name']}:\n{result.stdout}{result.stderr}")
    for reason, findings in failures:
        for finding in findings.splitlines():
            item, owner = SUBJECT.findall(finding)[0]
            path = "::".join(re.findall(r"\w+", f"{owner} {item}"))
            found.append((path.removeprefix(f"{crate}::"), reason))
    return sorted(set(found))


def upgrade_steps() -> list[list[str]]:
    """The words in backticks of each upgrade step of the coming release."""
    unreleased = (ROOT / "CHANGELOG.md").read_text().partition("\n## Unreleased\n")[2]
    steps = unreleased.split("\n## ")[0].partition("### Upgrade steps\n")[2].split("\n### ")[0]
    return [re.findall(r"`([^`]+)`", step) for step in steps.split("\n- ")]


def main() -> int:
    archive = subprocess.run(
        ["git", "archive", RELEASED], cwd=ROOT, capture_output=True, check=False
    )
    if archive.returncode != 0 or not TOOL.exists():
        print(f"check_api: skipped; it needs the commit {RELEASED}, and {TOOL}")
        return 77
    with tempfile.TemporaryDirectory() as release:
        subprocess.run(["tar", "-xC", release], input=archive.stdout, check=True)
        baseline = document(Path(release), "baseline")
    current = document(ROOT, "current")

    steps, missing = upgrade_steps(), 0
    for name in current.keys() - baseline.keys():
        print(f"{name} is new since {RELEASED}, and has nothing to break")
    for name, package in baseline.items():
        named = [word for step in steps if name in step for word in step]
        for item, reason in breaks(package, current.get(name)):
            has_step = any(f"::{word}".endswith(f"::{item}") for word in named)
            print(f"{'has a step' if has_step else 'NO STEP':10}  `{name}`  `{item}`  {reason}")
            missing += not has_step
    if missing:
        print(f"check_api: undo the {missing} marked NO STEP, or give their steps in CHANGELOG.md")
        return 1
    print(f"Compared {len(baseline)} crates with {RELEASED}: no break lacks its upgrade step")
    return 0


if __name__ == "__main__":
    sys.exit(main())
