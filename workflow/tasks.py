from uuid import UUID

from celery import shared_task

from workflow.broker import TASK
from workflow.machine.enums import Priority
from workflow.scheduler import scheduler
from workflow.worker import drive_thread


@shared_task(name=TASK, ignore_result=True)
def drive(thread_id: str, priority: int = Priority.NORMAL) -> None:
    scheduler.run(UUID(thread_id), Priority(priority), drive_thread)
