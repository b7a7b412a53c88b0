-- The commits of any number of threads, with one statement for each table. Nothing is written for a thread that is stale.
-- Each `_rows` argument is a JSON array, or null. A binary column is given as its start and length in `content`.
-- `workflow/store/rows.py` fills in the lists of columns.
-- Rows are locked in this order: the thread, the day, the installation. A commit that locks either of the last two is alone.
-- A plan that is made for small tables is kept, so it must use the indexes. The cost that this adds to any other plan
-- would have it compiled.

CREATE FUNCTION vidima_commit(
    may_wait boolean, ids uuid[], read_revisions integer[], new_thread json, thread_rows json, progress_rows json,
    dropped_rows json, branch_rows json, attempt_rows json, step_rows json, call_rows json, delivery_rows json,
    blob_rows json, event_rows json, unsealed_rows json, write_rows json, content bytea, lease_slack double precision,
    limited_flow text, limited_day text, max_used_nanos bigint, signers text[],
    OUT written uuid[], OUT is_key_retired boolean
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    one record;
BEGIN
    IF new_thread IS NOT NULL THEN
        written := ids;
    ELSIF may_wait THEN
        written := ARRAY(
            SELECT id FROM vidima_workflow_thread WHERE id = ids[1] AND revision = read_revisions[1] FOR NO KEY UPDATE
        );
    ELSE
        -- One locked thread must not delay the others.
        written := ARRAY(
            SELECT id FROM vidima_workflow_thread
            WHERE id = ANY(ids) AND revision = read_revisions[array_position(ids, id)] FOR NO KEY UPDATE SKIP LOCKED
        );
    END IF;
    IF cardinality(written) = 0 THEN RETURN; END IF;
    IF limited_day IS NOT NULL THEN
        INSERT INTO vidima_workflow_day (flow, day, spent_nanos, reserved_nanos) VALUES (limited_flow, limited_day, 0, 0)
        ON CONFLICT DO NOTHING;
        IF max_used_nanos < (
            SELECT spent_nanos + reserved_nanos FROM vidima_workflow_day
            WHERE flow = limited_flow AND day = limited_day FOR UPDATE
        ) THEN
            written := ARRAY[]::uuid[];
            RETURN;
        END IF;
    END IF;
    IF signers IS NOT NULL THEN
        -- A key rotation takes the same lock, so it sees every statement that the old key signed.
        INSERT INTO vidima_workflow_installation (id, seq, head) VALUES ('{installation}', 0, '') ON CONFLICT DO NOTHING;
        SELECT signers && string_to_array(retired_keys, ' ') INTO is_key_retired FROM vidima_workflow_installation
        WHERE id = '{installation}' FOR UPDATE;
        IF is_key_retired THEN RETURN; END IF;
    END IF;
    IF new_thread IS NOT NULL THEN
        INSERT INTO vidima_workflow_thread
        SELECT * FROM json_populate_record(NULL::vidima_workflow_thread, new_thread);
    END IF;
    IF thread_rows IS NOT NULL THEN
        UPDATE vidima_workflow_thread stored SET ({thread.changeable}) = ROW({thread.given})
        FROM json_to_recordset(thread_rows) AS given({thread.types})
        WHERE stored.id = given.id AND stored.id = ANY(written);
    END IF;
    IF progress_rows IS NOT NULL THEN
        UPDATE vidima_workflow_thread stored SET ({progress.changeable}) = ROW({progress.given})
        FROM json_to_recordset(progress_rows) AS given({progress.types})
        WHERE stored.id = given.id AND stored.id = ANY(written);
    END IF;
    IF dropped_rows IS NOT NULL THEN
        FOR one IN
            SELECT * FROM json_to_recordset(dropped_rows) AS given(thread_id uuid, path text)
            WHERE thread_id = ANY(written)
        LOOP
            DELETE FROM vidima_workflow_branch WHERE thread_id = one.thread_id AND path = one.path;
        END LOOP;
    END IF;
    IF branch_rows IS NOT NULL THEN
        -- A worker keeps its lease from step to step while the lease is nearly whole. No indexed column changes then,
        -- so the update is heap-only.
        INSERT INTO vidima_workflow_branch AS stored ({branch.columns})
        SELECT {branch.values} FROM json_to_recordset(branch_rows) AS given({branch.types}) WHERE thread_id = ANY(written)
        ON CONFLICT ({branch.key}) DO UPDATE SET ({position.changeable}) = ROW({position.excluded}), due_at = CASE
            WHEN stored.worker <> '' AND stored.worker = excluded.worker
            AND date_part('epoch', excluded.due_at - stored.due_at) BETWEEN 0 AND lease_slack
            THEN stored.due_at ELSE excluded.due_at END;
    END IF;
    IF attempt_rows IS NOT NULL THEN
        FOR one IN
            SELECT * FROM json_to_recordset(attempt_rows) AS given(thread_id uuid, path text, attempt text)
            WHERE thread_id = ANY(written)
        LOOP
            UPDATE vidima_workflow_branch SET attempt = one.attempt WHERE thread_id = one.thread_id AND path = one.path;
        END LOOP;
    END IF;
    IF step_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_storedstep ({step.columns})
        SELECT {step.values} FROM json_to_recordset(step_rows) AS given({step.types}) WHERE thread_id = ANY(written)
        ON CONFLICT ({step.key}) DO UPDATE SET ({step.changeable}) = ROW({step.excluded});
    END IF;
    IF call_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_call ({call.columns})
        SELECT {call.values} FROM json_to_recordset(call_rows) AS given({call.types}) WHERE thread_id = ANY(written)
        ON CONFLICT ({call.key}) DO UPDATE SET ({call.changeable}) = ROW({call.excluded});
    END IF;
    IF delivery_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_delivery ({delivery.columns})
        SELECT {delivery.values} FROM json_to_recordset(delivery_rows) AS given({delivery.types})
        WHERE thread_id = ANY(written)
        ON CONFLICT ({delivery.key}) DO UPDATE SET ({delivery.changeable}) = ROW({delivery.excluded});
    END IF;
    IF blob_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_blob ({blob.columns})
        SELECT {blob.values} FROM json_to_recordset(blob_rows) AS given({blob.types}) WHERE chain = ANY(written)
        ON CONFLICT DO NOTHING;
    END IF;
    IF event_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_event ({event.columns})
        SELECT {event.values} FROM json_to_recordset(event_rows) AS given({event.types}) WHERE chain = ANY(written);
    END IF;
    IF unsealed_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_unsealed (chain, seq)
        SELECT * FROM json_to_recordset(unsealed_rows) AS given(chain uuid, seq integer) WHERE chain = ANY(written)
        ON CONFLICT DO NOTHING;
    END IF;
    IF write_rows IS NOT NULL THEN
        FOR one IN
            SELECT * FROM json_to_recordset(write_rows) AS given(thread_id uuid, sql text) WHERE thread_id = ANY(written)
        LOOP
            EXECUTE one.sql;
        END LOOP;
    END IF;
END $$;

-- The same, for one thread's usual commit: a running attempt finishes, and its branch moves on to the next. A claim
-- with nothing to finish gives no step, blobs or events. Plain arguments cost the server less than rows in JSON.
-- It returns whether it wrote.

CREATE FUNCTION vidima_commit_step(
    may_wait boolean, this_thread uuid, read_revision integer, lease_slack double precision,
    {usual.parameters}
) RETURNS boolean LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
    IF NOT may_wait THEN
        PERFORM FROM vidima_workflow_thread WHERE id = this_thread AND revision = read_revision
        FOR NO KEY UPDATE SKIP LOCKED;
        IF NOT FOUND THEN RETURN false; END IF;
    END IF;
    UPDATE vidima_workflow_thread SET ({progress.changeable}) = ROW({usual.progress})
    WHERE id = this_thread AND revision = read_revision;
    IF NOT FOUND THEN RETURN false; END IF;
    UPDATE vidima_workflow_branch SET ({position.changeable}) = ROW({usual.position}), due_at = CASE
        WHEN worker = branch_worker AND date_part('epoch', branch_due_at - due_at) BETWEEN 0 AND lease_slack
        THEN due_at ELSE branch_due_at END
    WHERE thread_id = this_thread AND path = branch_path;
    IF step_number IS NULL THEN RETURN true; END IF;
    INSERT INTO vidima_workflow_storedstep ({step.columns}) VALUES ({usual.step});
    -- The thread may already have a shared blob. The last blob is never one.
    IF first_blob_digest IS NOT NULL THEN
        INSERT INTO vidima_workflow_blob ({blob.columns}) VALUES ({usual.first_blob}) ON CONFLICT DO NOTHING;
    END IF;
    IF last_blob_digest IS NOT NULL THEN
        INSERT INTO vidima_workflow_blob ({blob.columns}) VALUES ({usual.last_blob});
    END IF;
    INSERT INTO vidima_workflow_event ({event.columns}) VALUES ({usual.finished}), ({usual.moved});
    RETURN true;
END $$;
