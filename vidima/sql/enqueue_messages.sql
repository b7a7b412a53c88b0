INSERT INTO vidima_message (webhook_id, public_id, type, thread_id, body, created_at, due_at, standing, tries)
SELECT id, %(public_id)s, %(type)s, %(thread)s, %(body)s, %(at)s, %(at)s, 'pending', 0
FROM vidima_webhook
WHERE events LIKE %(listed)s AND flow IN (
    %(flow)s,
    '@*',
    (SELECT CASE team WHEN '' THEN '' ELSE '@' || team END FROM vidima_workflow_definition WHERE fingerprint = %(definition)s)
)
