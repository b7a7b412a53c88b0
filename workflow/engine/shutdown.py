"""Tells every process of a worker's pool to claim nothing more."""

import mmap


class Flag:
    """A byte shared across a fork. It has no lock that a killed process could leave held."""

    def __init__(self) -> None:
        self._byte = mmap.mmap(-1, 1)

    def set(self) -> None:
        self._byte[0] = 1

    def is_set(self) -> bool:
        return self._byte[0] == 1


stopping = Flag()
