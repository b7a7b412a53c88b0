"""What is done to a release's installation, in a process whose environment names it."""

from click.testing import CliRunner

from vidima.cli import main


def command(*arguments):
    """Run a command in this process, and return its standard output."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def approve(thread_id):
    from review.decisions import decide
    from review.models import Request
    from tests.harness import work
    from vidima.cli.accounts import account_named

    request = Request.objects.get(thread_id=thread_id)
    ballot = {"outcome": "approved", "manifest_digest": request.manifest.digest, "comment": "As the help says."}
    decide(request, by=account_named("reviewer"), authenticated="password", **ballot)
    work()


def let_run_again(thread_id):
    from review.reconcile.actions import settle
    from review.reconcile.models import Doubt
    from tests.harness import work
    from vidima.cli.accounts import account_named

    answer = {"answer": "run_again", "reason": "The bank has no trace of it.", "acknowledged": True}
    settle(Doubt.objects.get(thread_id=thread_id), by=account_named("admin"), authenticated="password", **answer)
    work()
