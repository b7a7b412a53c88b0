import keyword
import re
import shlex
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

import click


@click.command("new")
@click.argument("name", default="refunds")
@click.option("--in", "folder", type=click.Path(file_okay=False, path_type=Path), default=".", help="Where to write.")
def command(name: str, folder: Path) -> None:
    """Write a starter flow, NAME.py, and its test."""
    name = name.removesuffix(".py")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,49}", name):
        raise click.BadParameter("use letters, digits, - and _, and start with a letter.", param_hint="NAME")
    module = name.lower().replace("-", "_")
    flow, test = folder / f"{module}.py", folder / f"test_{module}.py"
    if there := next(filter(Path.exists, (flow, test)), None):
        raise click.ClickException(f"{there} is already there. Nothing was written.")
    if keyword.iskeyword(module) or find_spec(module):
        raise click.BadParameter(f"`import {module}` means something else already. Try {name}_flow.", param_hint="NAME")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, source in ((flow, "flow.py.txt"), (test, "test_flow.py.txt")):
            template = Template((files("vidima") / "starter" / source).read_text(encoding="utf-8"))
            path.write_text(template.substitute(name=name, module=module), encoding="utf-8")
            click.echo(path)
    except OSError as error:
        raise click.ClickException(f"Cannot write to {folder}: {error.strerror}.") from error
    next_steps = [
        f"pytest {shlex.quote(str(test))}",
        "vidima user add NAME --role operator --role reviewer",
        f"VIDIMA_FLOWS={shlex.quote(str(flow))} vidima up",
    ]
    click.echo("\n  ".join(["Next:", *next_steps]), err=True)
