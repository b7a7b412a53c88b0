from django.apps import AppConfig


class ReviewConfig(AppConfig):
    name = "review"
    label = "vidima_review"
    verbose_name = "Vidima review"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from review import receivers
        from review.accounts import actions, sso
        from review.actions import raise_expiring
        from review.notifications import send_notices
        from workflow.sweeper import add_periodic_task

        receivers.connect()
        actions.listen_factors()
        sso.listen()
        actions.listen()
        actions.listen_passwords()
        add_periodic_task(sso.confirm_idle, every_seconds=60)
        add_periodic_task(actions.record_unseen_closures, every_seconds=30)
        add_periodic_task(raise_expiring, every_seconds=2)
        add_periodic_task(send_notices, every_seconds=5)
