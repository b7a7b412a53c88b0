"""A flow as data: its graph, its typed state, how values are stored, and the checks that run when it loads."""
