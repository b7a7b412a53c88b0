import sys

import click

from vidima.cli import options


@click.command("doctor")
@options.as_json
def command(as_json: bool) -> None:
    """Check settings, database, key, flows, broker and processes.

    Says how to mend what it finds, and exits with 1 if any check fails.
    """
    from vidima.cli.site import join_site
    from vidima.cli.terminal import print_json_array, print_table

    join_site(prepare=False)

    from vidima.doctor import examine

    findings = list(examine())
    if as_json:
        print_json_array(finding._asdict() for finding in findings)
    else:
        print_table((finding.level, finding.part, finding.text) for finding in findings)
    sys.exit(any(finding.level == "failed" for finding in findings))
