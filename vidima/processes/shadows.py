"""A check that no module of the user's hides one of Vidima's apps, which have common names."""

from importlib.util import find_spec
from pathlib import Path

APPS = ("workflow", "review", "audit")


def refuse_shadows() -> None:
    root = Path(__file__).resolve().parents[2]
    for name in APPS:
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve() != root / name / "__init__.py":
            raise ImportError(
                f"{spec.origin} shadows Vidima's own package '{name}'. Rename it, or take its folder off the import"
                " path. A flow file may keep such a name if VIDIMA_FLOWS gives its path."
            )
