import click

from vidima.cli import options


@click.command("demo")
@options.port
@options.workers
@options.pool
def command(port: int, workers: int, pool: str) -> None:
    """Run the examples, with accounts and sample threads.

    This is `up`, plus the examples' outside services. Each start gives the demo's accounts new passwords.
    """
    from vidima.cli.site import open_site, use_flows
    from workflow.config import config

    open_site(prepare=False)
    if config().production:
        raise click.ClickException("The demo makes accounts with every role, so it does not run in production.")
    open_site(migrate=True)

    from vidima.cli.demo_accounts import demo_accounts
    from vidima.cli.serving import serving
    from vidima.examples import demo
    from vidima.processes.supervisor import Child

    use_flows(*dict.fromkeys([*config().flows, *demo.FLOWS]))
    service = Child("example service", demo.service_command(config().home))
    with serving(port=port, workers=workers, pool=pool, services=[service]) as site:
        accounts = demo_accounts()
        click.echo("Preparing the sample threads ...", err=True)
        demo.seed({account.role: account.username for account in accounts})
        width = max(len(account.username) for account in accounts)
        table = "\n".join(f"  {account.username:{width}}  {account.password}" for account in accounts)
        click.echo(f"Vidima is at {site.url}\n\nSign in as one of these, each with the role of its name:\n\n{table}\n")
        click.echo("Ctrl-C stops it.", err=True)
        site.supervisor.run()
