import click


@click.command("send")
@click.argument("thread")
@click.argument("wait")
@click.option("--value", "text", metavar="JSON", required=True, help="""Such as 12, '"text"' or '{"paid": true}'.""")
@click.option("--key", help="The same key delivers once, and refuses another value.")
def command(thread: str, wait: str, text: str, key: str | None) -> None:
    """Bring a value to a thread's wait.

    A value that comes before the thread waits is kept for it.
    """
    from vidima.cli.site import join_site
    from workflow.definition.stored_json import read_json

    if key == "":
        raise click.UsageError("--key is empty.")
    try:
        value = read_json(text.encode(errors="surrogateescape"))
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}. Text needs double quotes.", param_hint="--value") from error
    join_site()

    from workflow.engine.sending import send_value
    from workflow.rules.actors import Actor

    is_new = send_value(thread, wait, value, by=Actor.command(), key=key)
    click.echo("Sent." if is_new else "This key has already brought this value, so nothing was sent.", err=True)
