import click


@click.command("budget")
@click.argument("thread")
@click.option("--usd", metavar="DOLLARS", help="The new total, in US dollars.")
@click.option("--tokens", type=int, help="The new total of input and output tokens.")
@click.option("--tool-calls", type=int, help="The new total of tool calls.")
@click.option("--reason", required=True, help="Why. It is signed, and goes on record.")
def command(thread: str, usd: str | None, tokens: int | None, tool_calls: int | None, reason: str) -> None:
    """Raise a thread's budget, and print its status.

    A thread that its budget stopped goes on from there.
    """
    if (usd, tokens, tool_calls) == (None, None, None):
        raise click.UsageError("Give --usd, --tokens or --tool-calls.")

    from vidima.cli.site import join_site

    join_site()

    from workflow.definition.values import Budget
    from workflow.engine.controls import raise_budget
    from workflow.engine.summaries import get_thread
    from workflow.rules.actors import Actor

    try:
        budget = Budget(usd=usd, tokens=tokens, tool_calls=tool_calls)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    raise_budget(thread, budget, by=Actor.command(), authenticated="command", reason=reason)
    click.echo(get_thread(thread).status)
