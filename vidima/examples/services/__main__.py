import signal
from contextlib import suppress
from pathlib import Path

import click

from .server import listen


@click.command()
@click.option("--home", required=True, type=click.Path(file_okay=False, path_type=Path), help="Vidima's home folder.")
def main(home: Path) -> None:
    """Run the examples' payments, mail and package registry on loopback."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), listen(home) as server:
        server.serve_forever()


if __name__ == "__main__":
    main()
