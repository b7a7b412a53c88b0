-- The events that may name searchable content, in these spans: thread, after which seq, and up to which.
SELECT event.chain, event.data
FROM (VALUES {rows}) AS span
CROSS JOIN vidima_workflow_event AS event
WHERE event.chain = span.column1 AND event.seq > span.column2 AND event.seq <= span.column3
    AND event.kind NOT IN ('step.started', 'call.finished', 'gate.opened', 'thread.status')
    AND event.data LIKE '%%ref":"%%'
ORDER BY event.seq
