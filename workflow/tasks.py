from uuid import UUID

from celery import shared_task

from workflow.engine.driving import drive_thread
from workflow.engine.waking import TASK


@shared_task(name=TASK, ignore_result=True)
def drive(thread_id: str) -> None:
    drive_thread(UUID(thread_id))
