"""A release line: plan a small package, build it in a workspace, test it, and publish it once a person approves."""

from .graph import flow

__all__ = ["flow"]
