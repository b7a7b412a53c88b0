-- A thread, with a row for each branch that is not parked, and with its input if that is within the given size.
-- `workflow/store/queries.py` fills in the lists of columns.
SELECT {thread}, {branch}, definition.layouts, definition.defaults,
    (SELECT COUNT(*) FROM vidima_workflow_pause WHERE flow = thread.flow), input.salt, input.body
FROM vidima_workflow_thread thread
LEFT JOIN vidima_workflow_definition definition ON definition.fingerprint = thread.definition_id
LEFT JOIN vidima_workflow_blob input ON input.chain = thread.id AND input.digest = thread.input_ref
    AND length(input.body) <= %s
LEFT JOIN vidima_workflow_branch branch ON branch.thread_id = thread.id AND NOT ({is_parked})
WHERE thread.id = %s
