from django.apps import AppConfig


class ReviewConfig(AppConfig):
    name = "review"
    label = "vidima_review"
    verbose_name = "Vidima review"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from review import announcements, expiry
        from review.notices.sending import send_notices
        from review.pages import panels, queue
        from review.people import closing, factors, identities, passwords
        from review.reconcile import announcements as effect_announcements
        from review.reconcile import panels as effect_panels
        from workflow.engine.chores import add_chore
        from workflow.web import navigation, slots

        announcements.listen()
        effect_announcements.listen()
        effect_panels.add_to_pages()
        factors.listen()
        identities.listen()
        closing.listen()
        passwords.listen()
        add_chore(identities.confirm_idle, every_seconds=60)
        add_chore(closing.record_unseen_closures, every_seconds=30)
        add_chore(expiry.raise_expiring, every_seconds=2)
        add_chore(send_notices, every_seconds=5)
        navigation.add(navigation.Entry("People", "vidima_people:list", "person", order=70))
        navigation.add(navigation.Entry("Review", "vidima_review:queue", "inbox", order=20, count=queue.count_waiting))
        slots.thread_panels.add("vidima/review/thread_panel.html", panels.of_thread, order=20)
        slots.step_panels.add("vidima/review/step_panel.html", panels.of_step, order=20)
