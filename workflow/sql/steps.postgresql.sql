-- Every attempt: those that are stored, and those that are running, which are on their branches.
-- `workflow/store/rows.py` fills in the lists of columns.

CREATE VIEW vidima_workflow_step AS
SELECT thread_id, {attempt.columns} FROM vidima_workflow_storedstep
UNION ALL
SELECT branch.thread_id, {attempt.running}
FROM vidima_workflow_branch branch, json_to_record(branch.attempt::json) AS running({attempt.types})
WHERE branch.attempt IS NOT NULL;
