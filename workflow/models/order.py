from django.db import models

from workflow.models.thread import Thread


class Order(models.Model):
    """To retry or cancel many threads. It is deleted once that is done: the record is on each thread's chain."""

    id = models.BigAutoField(primary_key=True)
    verb = models.TextField()
    reason = models.TextField()  # content
    by = models.TextField()
    by_name = models.TextField()


class OrderItem(models.Model):
    """A thread that an order has yet to reach. A later order takes the place of an earlier one."""

    thread = models.OneToOneField(Thread, models.CASCADE, primary_key=True, related_name="+")
    order = models.ForeignKey(Order, models.CASCADE, related_name="items")
