"""The configs that are shipped."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the recipes inside the package, and a checkout beside it.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def is_recipe(name: str) -> bool:
    return name in (file.stem for file in RECIPES.glob("*.py"))
