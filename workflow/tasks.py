from uuid import UUID

from celery import shared_task

from workflow.broker import TASK
from workflow.worker import drive_thread


@shared_task(name=TASK, ignore_result=True)
def drive(thread_id: str) -> None:
    drive_thread(UUID(thread_id))
