"""Running a flow's code between two commits, against any store."""
