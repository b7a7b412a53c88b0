-- Every attempt: those that are stored, and those that are running, which are on their branches.
-- `workflow/store/commits.py` fills in the lists of columns.

CREATE VIEW vidima_workflow_step AS
SELECT thread_id, {step.stored} FROM vidima_workflow_storedstep
UNION ALL
SELECT thread_id, {step.extracted} FROM vidima_workflow_branch WHERE attempt IS NOT NULL;
