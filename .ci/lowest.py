"""Prints the lowest version that pyproject.toml allows of each dependency, as requirements for pip.

The argument names the extras to include, separated by commas.
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet


def lowest(text: str) -> Requirement:
    requirement = Requirement(text)
    floors = [each.version for each in requirement.specifier if each.operator in (">=", "==")]
    if len(floors) != 1 or "*" in floors[0]:
        sys.exit(f"pyproject.toml: {text!r} must name its lowest version once, with >= or == and no *")
    requirement.specifier = SpecifierSet(f"=={floors[0]}")
    return requirement


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [text for extra in sys.argv[1].split(",") for text in project["optional-dependencies"][extra]]
    print(*map(lowest, project["dependencies"] + extras), sep="\n")
