from workflow.models.batch import Batch, BatchRow, Upload
from workflow.models.branch import Branch
from workflow.models.call import Call
from workflow.models.chain import Blob, Event, Installation, Unsealed
from workflow.models.day import Day
from workflow.models.definition import Definition, Pause
from workflow.models.delivery import Delivery
from workflow.models.key_check import KeyCheck
from workflow.models.order import Order, OrderItem
from workflow.models.pulse import Pulse
from workflow.models.restore import DatabaseOids, LostEffect, Restore
from workflow.models.step import Step
from workflow.models.thread import Thread

__all__ = [
    "Batch",
    "BatchRow",
    "Blob",
    "Branch",
    "Call",
    "DatabaseOids",
    "Day",
    "Definition",
    "Delivery",
    "Event",
    "Installation",
    "KeyCheck",
    "LostEffect",
    "Order",
    "OrderItem",
    "Pause",
    "Pulse",
    "Restore",
    "Step",
    "Thread",
    "Unsealed",
    "Upload",
]
