from django.apps import AppConfig

from workflow.signals import defer


class ReviewConfig(AppConfig):
    name = "review"
    label = "vidima_review"
    verbose_name = "Vidima review"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from review.accounts import actions

        # Not deferred: a site can save a user or sign one in before any event or request.
        actions.listen()
        defer(self._add_receivers_and_tasks)

    def _add_receivers_and_tasks(self) -> None:
        from review import learning, receivers
        from review.accounts import actions, sso
        from review.actions import raise_expiring
        from review.chat import send_to_chat
        from review.claims import check_approvers
        from review.notifications import send_notices
        from workflow.sweeper import add_periodic_task

        receivers.connect()
        sso.listen()
        add_periodic_task(sso.confirm_idle, every_seconds=60)
        add_periodic_task(actions.record_unseen_closures, every_seconds=30)
        add_periodic_task(raise_expiring, every_seconds=2)
        add_periodic_task(learning.refit, every_seconds=learning.REFIT_SECONDS)
        add_periodic_task(send_notices, every_seconds=5)
        add_periodic_task(send_to_chat, every_seconds=5)
        add_periodic_task(check_approvers, every_seconds=10)
