"""A flow's graph as an SVG picture, plain or marked with what happened on it."""

from workflow.drawing.marks import Edge, EdgeMark, Marks, NodeMark
from workflow.drawing.picture import draw

__all__ = ["Edge", "EdgeMark", "Marks", "NodeMark", "draw"]
