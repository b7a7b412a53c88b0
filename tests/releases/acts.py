"""What is done to a release's installation, in a process whose environment names it."""

from click.testing import CliRunner

from vidima.cli import main


def command(*arguments):
    """Run a command in this process, and return its standard output."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def approve(thread_id):
    from review.accounts.actions import named
    from review.actions import decide
    from review.models import ReviewRequest
    from tests.harness import work

    request = ReviewRequest.objects.get(thread_id=thread_id)
    decision_input = {"outcome": "approved", "manifest_digest": request.manifest.digest, "comment": "As the help says."}
    decide(request, by=named("reviewer"), authenticated="password", **decision_input)
    work()


def let_run_again(thread_id):
    from review.accounts.actions import named
    from review.models import UnknownOutcome
    from review.reconcile.actions import settle
    from tests.harness import work

    answer = {"answer": "run_again", "reason": "The bank has no trace of it.", "acknowledged": True}
    settle(UnknownOutcome.objects.get(thread_id=thread_id), by=named("admin"), authenticated="password", **answer)
    work()
