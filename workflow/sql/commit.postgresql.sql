-- One commit of a thread. It returns 'written', or else 'stale' or 'key_retired' with nothing written.
-- Each `_rows` argument is a JSON array, or null. A binary column is given as its start and length in `content`.
-- `workflow/store/commits.py` fills in the lists of columns.
-- Rows are locked in this order: the thread, the day, the installation.

CREATE FUNCTION vidima_commit(
    may_wait boolean, this_thread uuid, read_revision integer, is_whole boolean, thread_row json,
    dropped text[], branch_rows json, attempt_rows json,
    step_rows json, call_rows json, delivery_rows json, blob_rows json, event_rows json, content bytea,
    unsealed_seq integer, limited_day text, max_used_nanos bigint, signers text[], writes text[]
) RETURNS text LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
DECLARE
    latest vidima_workflow_thread := json_populate_record(NULL::vidima_workflow_thread, thread_row);
    used_nanos bigint;
    retired text[];
    statement text;
BEGIN
    IF NOT may_wait THEN
        -- In a shared commit, one locked thread must not delay the others.
        PERFORM FROM vidima_workflow_thread WHERE id = this_thread AND revision = read_revision
        FOR NO KEY UPDATE SKIP LOCKED;
        IF NOT FOUND THEN RETURN 'stale'; END IF;
    ELSIF read_revision IS NOT NULL AND (limited_day IS NOT NULL OR signers IS NOT NULL) THEN
        PERFORM FROM vidima_workflow_thread WHERE id = this_thread AND revision = read_revision FOR NO KEY UPDATE;
        IF NOT FOUND THEN RETURN 'stale'; END IF;
    END IF;
    IF limited_day IS NOT NULL THEN
        INSERT INTO vidima_workflow_day (flow, day, spent_nanos, reserved_nanos) VALUES (latest.flow, limited_day, 0, 0)
        ON CONFLICT DO NOTHING;
        SELECT spent_nanos + reserved_nanos INTO used_nanos FROM vidima_workflow_day
        WHERE flow = latest.flow AND day = limited_day FOR UPDATE;
        IF used_nanos > max_used_nanos THEN RETURN 'stale'; END IF;
    END IF;
    IF signers IS NOT NULL THEN
        -- A key rotation takes the same lock, so it sees every statement that the old key signed.
        INSERT INTO vidima_workflow_installation (id, seq, head) VALUES ('{installation}', 0, '') ON CONFLICT DO NOTHING;
        SELECT string_to_array(retired_keys, ' ') INTO retired FROM vidima_workflow_installation
        WHERE id = '{installation}' FOR UPDATE;
        IF signers && retired THEN RETURN 'key_retired'; END IF;
    END IF;
    IF read_revision IS NULL THEN
        INSERT INTO vidima_workflow_thread VALUES (latest.*);
    ELSIF is_whole THEN
        UPDATE vidima_workflow_thread SET ({thread.changeable}) = ROW({thread.latest})
        WHERE id = this_thread AND revision = read_revision;
    ELSE
        UPDATE vidima_workflow_thread SET ({progress.columns}) = ROW({progress.latest})
        WHERE id = this_thread AND revision = read_revision;
    END IF;
    IF NOT FOUND THEN RETURN 'stale'; END IF;
    IF dropped IS NOT NULL THEN
        DELETE FROM vidima_workflow_branch WHERE thread_id = this_thread AND path = ANY(dropped);
    END IF;
    IF branch_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_branch (thread_id, {branch.columns})
        SELECT this_thread, {branch.values} FROM json_to_recordset(branch_rows) AS given({branch.types})
        ON CONFLICT ({branch.key}) DO UPDATE SET ({branch.changeable}) = ROW({branch.excluded});
    END IF;
    IF attempt_rows IS NOT NULL THEN
        UPDATE vidima_workflow_branch stored SET attempt = given.attempt
        FROM json_to_recordset(attempt_rows) AS given(path text, attempt text)
        WHERE thread_id = this_thread AND stored.path = given.path;
    END IF;
    IF step_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_storedstep (thread_id, {step.columns})
        SELECT this_thread, {step.values} FROM json_to_recordset(step_rows) AS given({step.types})
        ON CONFLICT ({step.key}) DO UPDATE SET ({step.changeable}) = ROW({step.excluded});
    END IF;
    IF call_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_call (thread_id, {call.columns})
        SELECT this_thread, {call.values} FROM json_to_recordset(call_rows) AS given({call.types})
        ON CONFLICT ({call.key}) DO UPDATE SET ({call.changeable}) = ROW({call.excluded});
    END IF;
    IF delivery_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_delivery (thread_id, {delivery.columns})
        SELECT this_thread, {delivery.values} FROM json_to_recordset(delivery_rows) AS given({delivery.types})
        ON CONFLICT ({delivery.key}) DO UPDATE SET ({delivery.changeable}) = ROW({delivery.excluded});
    END IF;
    IF blob_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_blob (chain, {blob.columns})
        SELECT this_thread, {blob.values} FROM json_to_recordset(blob_rows) AS given({blob.types})
        ON CONFLICT DO NOTHING;
    END IF;
    IF event_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_event (chain, {event.columns})
        SELECT this_thread, {event.values} FROM json_to_recordset(event_rows) AS given({event.types});
    END IF;
    IF unsealed_seq IS NOT NULL THEN
        INSERT INTO vidima_workflow_unsealed (chain, seq) VALUES (this_thread, unsealed_seq) ON CONFLICT DO NOTHING;
    END IF;
    IF writes IS NOT NULL THEN
        FOREACH statement IN ARRAY writes LOOP
            EXECUTE statement;
        END LOOP;
    END IF;
    RETURN 'written';
END $$;

-- The same, for the usual commit: a running attempt finishes, and its branch moves on to the next. Plain arguments
-- cost the server much less than rows in JSON. It returns 'written' or 'stale'.

CREATE FUNCTION vidima_commit_step(
    may_wait boolean, this_thread uuid, read_revision integer, lease_slack double precision,
    {usual.parameters}
) RETURNS text LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
    IF NOT may_wait THEN
        PERFORM FROM vidima_workflow_thread WHERE id = this_thread AND revision = read_revision
        FOR NO KEY UPDATE SKIP LOCKED;
        IF NOT FOUND THEN RETURN 'stale'; END IF;
    END IF;
    UPDATE vidima_workflow_thread SET ({progress.columns}) = ROW({usual.progress})
    WHERE id = this_thread AND revision = read_revision;
    IF NOT FOUND THEN RETURN 'stale'; END IF;
    -- A worker keeps its lease from step to step while the lease is nearly whole. No indexed column changes then,
    -- so the update is heap-only.
    UPDATE vidima_workflow_branch SET ({usual.branch_columns}) = ROW({usual.branch}), due_at = CASE
        WHEN date_part('epoch', branch_due_at - due_at) BETWEEN 0 AND lease_slack THEN due_at ELSE branch_due_at END
    WHERE thread_id = this_thread AND path = branch_path;
    INSERT INTO vidima_workflow_storedstep (thread_id, {step.columns}) VALUES (this_thread, {usual.step});
    -- The thread may already have a shared blob. The last blob is never one.
    IF first_blob_digest IS NOT NULL THEN
        INSERT INTO vidima_workflow_blob (chain, {blob.columns}) VALUES (this_thread, {usual.first_blob})
        ON CONFLICT DO NOTHING;
    END IF;
    IF last_blob_digest IS NOT NULL THEN
        INSERT INTO vidima_workflow_blob (chain, {blob.columns}) VALUES (this_thread, {usual.last_blob});
    END IF;
    INSERT INTO vidima_workflow_event (chain, {event.columns})
    VALUES (this_thread, {usual.finished}), (this_thread, {usual.moved});
    RETURN 'written';
END $$;
