from django.apps import AppConfig


class ReviewConfig(AppConfig):
    name = "review"
    label = "vidima_review"
    verbose_name = "Vidima review"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from review import announcements, panels, queue
        from review.reconcile import announcements as effect_announcements
        from review.reconcile import panels as effect_panels
        from workflow.web import navigation, slots

        announcements.listen()
        effect_announcements.listen()
        effect_panels.add_to_pages()
        navigation.add(navigation.Entry("Review", "vidima_review:queue", "inbox", order=20, count=queue.count_waiting))
        slots.thread_panels.add("vidima/review/thread_panel.html", panels.of_thread, order=20)
        slots.step_panels.add("vidima/review/step_panel.html", panels.of_step, order=20)
