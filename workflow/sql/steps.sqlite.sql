-- Every attempt: those that are stored, and those that are running, which are on their branches.
-- `workflow/store/rows.py` fills in the lists of columns.

CREATE VIEW vidima_workflow_step AS
SELECT thread_id, {attempt.stored} FROM vidima_workflow_storedstep
UNION ALL
SELECT thread_id, {attempt.extracted} FROM vidima_workflow_branch WHERE attempt IS NOT NULL;
