-- The blobs with these chains and digests. A body over the given size is null.
SELECT blob.chain, blob.digest, blob.salt, CASE WHEN length(blob.body) <= %s THEN blob.body END
FROM (VALUES {rows}) AS wanted
CROSS JOIN vidima_workflow_blob AS blob
WHERE blob.chain = wanted.column1 AND blob.digest = wanted.column2
