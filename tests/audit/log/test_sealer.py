from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from django.db import transaction
from pydantic import SecretStr
from pymerkle import InmemoryTree

from audit.integrity.database import verify_database
from audit.log import merkle, sealer
from audit.log.checkpoints import verified_checkpoint
from audit.log.sealer import current_checkpoint, publish, seal
from audit.models import Leaf, Log
from tests.audit.histories import finished, tickets, waiting
from tests.harness import in_parallel, start
from workflow.errors import Refused
from workflow.signing.keys import keyring


def test_a_batch_gives_each_chain_one_leaf_over_its_head(db):
    threads = [finished(), waiting()]
    seal()
    assert set(Leaf.objects.values_list("chain", "seq", "head")) == {(each.id, each.seq, each.head) for each in threads}


def test_an_idle_sealer_makes_one_query(db, django_assert_num_queries):
    waiting(), seal()
    with django_assert_num_queries(1):
        seal()


def test_the_stored_tree_is_the_tree_of_its_leaves(db, monkeypatch):
    monkeypatch.setattr(sealer, "MARKS_PER_BATCH", 4)
    checkpoints = []
    for count in (1, 2, 1, 9):
        for _ in range(count):
            start(tickets, text="one more")
        checkpoints.append(verified_checkpoint(current_checkpoint(), keyring().trusted))

    theirs, newest = InmemoryTree(algorithm="sha256"), checkpoints[-1]
    for leaf in Leaf.objects.order_by("index"):
        theirs.append_entry(data := merkle.leaf_data(leaf.chain, leaf.seq, leaf.head))
        assert merkle.is_included(data, leaf.index, 13, sealer.inclusion_proof(leaf.index, 13), newest.root)
    assert [each.root for each in checkpoints] == [theirs.get_root(size) for size in (1, 3, 4, 13)]
    assert [len(sealer.consistency_proof(each, newest, name="")) for each in checkpoints] == [4, 5, 2, 0]


@pytest.mark.postgres
def test_a_commit_that_comes_late_is_sealed_all_the_same(transactional_db):
    waiting()
    with transaction.atomic():
        late = start(tickets, text="begun first, committed last")
        assert in_parallel(lambda: (start(tickets, text="quick"), seal())[1]) == [None]
    assert not Leaf.objects.filter(chain=late.id).exists()
    seal()
    assert verify_database()["unsealed"] == 0


def test_checkpoints_go_to_a_folder_once_each(db, configure, tmp_path):
    configure(checkpoints=str(tmp_path / "kept"))
    notes = []
    for _ in range(2):
        waiting()
        notes.append(current_checkpoint())
        publish(), publish()
    assert [path.read_text() for path in sorted((tmp_path / "kept").iterdir())] == notes
    assert verify_database(kept=[tmp_path / "kept"])["checkpoints"] == 2


def test_a_checkpoint_is_posted_until_it_is_taken(db, configure):
    answers, received = [503, 302, 204], []

    class Witness(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.headers["Authorization"], self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(answers.pop(0))
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Witness) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        configure(checkpoints=f"http://127.0.0.1:{server.server_port}/add", checkpoints_token=SecretStr("s3cret\n"))
        waiting()
        note = current_checkpoint()
        for _ in range(2):
            with pytest.raises(Refused, match="could not be sent"):
                publish()
        publish(), publish()
        server.shutdown()
    assert received == [("Bearer s3cret", note.encode())] * 3
    assert Log.objects.get().published_size == 1


@pytest.mark.parametrize(("path", "token"), [("add", "s3cret\nmore"), ("s3cret-\u00e9", "")])
def test_a_token_or_url_that_cannot_be_sent_is_refused_and_not_shown(db, configure, path, token):
    waiting(), seal()
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        configure(checkpoints=f"http://127.0.0.1:{server.server_port}/{path}", checkpoints_token=SecretStr(token))
        with pytest.raises(Refused, match="could not be sent") as refusal:
            publish()
    assert "s3cret" not in str(refusal.value)
