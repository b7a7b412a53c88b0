"""How a thread moves. Plain Python over records: no database, no clock of its own and none of a flow's code."""
