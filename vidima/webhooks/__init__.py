"""Telling other systems that a thread waits or has ended, by Standard Webhooks."""
