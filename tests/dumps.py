"""A SQLite database as SQL. Python's `iterdump` cannot restore a full-text table, so that is built again."""

FTS_TABLE = "vidima_audit_searchterms"


def dump_of(database):
    (create,) = database.execute("SELECT sql FROM sqlite_master WHERE name = ?", [FTS_TABLE]).fetchone()
    others = [each for each in database.iterdump() if FTS_TABLE not in each or each.startswith("CREATE TRIGGER")]
    statements = [*others, f"{create};", f"INSERT INTO {FTS_TABLE} ({FTS_TABLE}) VALUES ('rebuild');"]
    return "".join(f"{statement}\n" for statement in statements)
