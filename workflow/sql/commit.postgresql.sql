-- One commit of a thread. It returns 'written', or else 'stale' or 'key_retired' with nothing written.
-- Each `_rows` argument is a JSON array, or null. `workflow/store/sql.py` fills in the lists of columns.
-- Rows are locked in this order: the thread, the day, the installation.

CREATE FUNCTION vidima_commit(
    is_new boolean, thread_rows json, dropped text[],
    branch_rows json, step_rows json, call_rows json, delivery_rows json,
    blob_rows json, event_rows json, unsealed_rows json,
    limited_day text, max_used_nanos bigint, signers text[], writes text[]
) RETURNS text LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
DECLARE
    latest record;
    used_nanos bigint;
    retired text[];
    statement text;
BEGIN
    SELECT {thread.values} FROM json_to_recordset(thread_rows) AS given({thread.types}) INTO latest;
    IF NOT is_new AND (limited_day IS NOT NULL OR signers IS NOT NULL) THEN
        PERFORM FROM vidima_workflow_thread WHERE id = latest.id AND revision = latest.revision - 1 FOR NO KEY UPDATE;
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
    IF is_new THEN
        INSERT INTO vidima_workflow_thread ({thread.columns}) VALUES ({thread.latest_row});
    ELSE
        UPDATE vidima_workflow_thread SET ({thread.changeable}) = ROW({thread.latest})
        WHERE id = latest.id AND revision = latest.revision - 1;
        IF NOT FOUND THEN RETURN 'stale'; END IF;
    END IF;
    IF dropped IS NOT NULL THEN
        DELETE FROM vidima_workflow_branch WHERE thread_id = latest.id AND path = ANY(dropped);
    END IF;
    IF branch_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_branch ({branch.columns})
        SELECT {branch.values} FROM json_to_recordset(branch_rows) AS given({branch.types})
        ON CONFLICT ({branch.key}) DO UPDATE SET ({branch.changeable}) = ROW({branch.excluded});
    END IF;
    IF step_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_step ({step.columns})
        SELECT {step.values} FROM json_to_recordset(step_rows) AS given({step.types})
        ON CONFLICT ({step.key}) DO UPDATE SET ({step.changeable}) = ROW({step.excluded});
    END IF;
    IF call_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_call ({call.columns})
        SELECT {call.values} FROM json_to_recordset(call_rows) AS given({call.types})
        ON CONFLICT ({call.key}) DO UPDATE SET ({call.changeable}) = ROW({call.excluded});
    END IF;
    IF delivery_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_delivery ({delivery.columns})
        SELECT {delivery.values} FROM json_to_recordset(delivery_rows) AS given({delivery.types})
        ON CONFLICT ({delivery.key}) DO UPDATE SET ({delivery.changeable}) = ROW({delivery.excluded});
    END IF;
    IF blob_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_blob ({blob.columns})
        SELECT {blob.values} FROM json_to_recordset(blob_rows) AS given({blob.types});
    END IF;
    IF event_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_event ({event.columns})
        SELECT {event.values} FROM json_to_recordset(event_rows) AS given({event.types});
    END IF;
    IF unsealed_rows IS NOT NULL THEN
        INSERT INTO vidima_workflow_unsealed ({unsealed.columns})
        SELECT {unsealed.values} FROM json_to_recordset(unsealed_rows) AS given({unsealed.types});
    END IF;
    IF writes IS NOT NULL THEN
        FOREACH statement IN ARRAY writes LOOP
            EXECUTE statement;
        END LOOP;
    END IF;
    RETURN 'written';
END $$;
