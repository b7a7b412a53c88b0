import asyncio
import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from audit.retention import erase_thread
from tests.audit.histories import ADMIN
from tests.harness import ADA, pass_time, run, start, work
from vidima import END, START, Append, Flow, Local, Patch, Replace, State, Workspace, tool
from workflow.actions import cancel_thread
from workflow.errors import LeaseRevoked
from workflow.store import blobs
from workflow.workspaces import Repository

pytestmark = pytest.mark.django_db(transaction=True)


class Job(State):
    commit: Replace[str] = Replace("")
    own: Local[str]
    seen: Append[str]


class Killed(KeyboardInterrupt):
    pass


def flow_of(*edits):
    """A node for each function, which is given the open workspace and the context. Each commits."""
    flow, nodes = Flow("files", Job), []
    for number, edit in enumerate(edits):

        def node(job, ctx, edit=edit):
            with Workspace(ctx, at=job.commit) as workspace:
                edit(workspace, ctx)
                return Job.commit.set(workspace.commit("Edit"))

        node.__name__ = f"edit_{number}"
        nodes.append(flow.recorded(writes=[Job.commit])(node))
    flow.chain(START, *nodes, END)
    return flow


def write(**files):
    return lambda workspace, ctx: [(workspace.path / name).write_text(text) for name, text in files.items()]


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def committed(thread):
    git, commit = Repository(thread.id).git, thread.state["commit"]
    return {name: git("show", f"{commit}:{name}") for name in git("ls-tree", "-r", "--name-only", commit).split()}


def test_each_step_builds_on_the_last_and_the_same_work_makes_the_same_commit():
    flow = flow_of(write(a="1", b="1"), write(b="2"), write())
    first, second = run(flow), run(flow)

    assert committed(first) == {"a": "1", "b": "2"}
    assert len(Repository(first.id).git("rev-list", first.state["commit"]).split()) == 2
    assert first.state == second.state
    assert Repository(first.id).path != Repository(second.id).path


def test_a_new_attempt_starts_from_the_recorded_commit_and_its_predecessor_cannot_reach_it():
    seen, abandoned = [], []

    def edit(workspace, ctx):
        seen.append(files_in(workspace.path))
        if ctx.attempt == 1:
            write(a="half", junk="untracked")(workspace, ctx)
            workspace.commit("Never recorded")
            abandoned.append((workspace.path, workspace._open.pop_all()))  # a killed worker tidies nothing
            raise RuntimeError
        with suppress(FileNotFoundError):
            (abandoned[0][0] / "late").write_text("from a worker that woke up")
        write(b="2")(workspace, ctx)

    thread = run(flow_of(write(a="1"), edit))

    assert seen == [{"a": "1"}, {"a": "1"}]
    assert committed(thread) == {"a": "1", "b": "2"}
    assert not abandoned[0][0].exists()


@pytest.mark.parametrize("killed_after", [1, 2, 3])
def test_reused_calls_keep_their_edits(killed_after):
    made, finally_there = [], {}

    @tool(version="1")
    def append(path: Path, text: str) -> int:
        made.append(text)
        with path.open("a") as file:
            return file.write(text)

    def edit(workspace, ctx):
        @tool(version="1")
        def tidy() -> None:
            made.append("tidy")
            (workspace.path / "old").unlink()

        calls = [(append, workspace.path / "log", "one"), (tidy,), (append, workspace.path / "cache", "two")]
        for number, call in enumerate(calls, 1):
            ctx.call(*call)
            write(**{f"direct{number}": ""})(workspace, ctx)
            if (ctx.attempt, number) == (1, killed_after):
                raise Killed
        finally_there.update(files_in(workspace.path))

    thread = start(flow_of(write(old="", **{".gitignore": "cache"}), edit))
    with pytest.raises(Killed):
        work()
    pass_time(minutes=1)
    work()

    assert made == ["one", "tidy", "two"]
    assert [call.status for call in thread.calls()].count("reused") == killed_after
    assert committed(thread) == {".gitignore": "cache", "log": "one", "direct1": "", "direct2": "", "direct3": ""}
    assert finally_there["cache"] == "two"


def after_a_crash(edit):
    """The thread of a node that is killed once, at the end of `edit`."""

    def killed_once(workspace, ctx):
        edit(workspace, ctx)
        if ctx.attempt == 1:
            raise Killed

    thread = start(flow_of(killed_once))
    with pytest.raises(Killed):
        work()
    pass_time(minutes=1)
    work()
    return thread


def reused(thread):
    return [call.status for call in thread.calls()].count("reused")


@tool(version="1")
async def append(path: Path) -> None:
    with path.open("a") as file:
        file.write("x")
    await asyncio.sleep(0.05)  # so that calls would overlap


def test_a_reused_call_makes_and_removes_empty_folders():
    @tool(version="1")
    def rearrange(folder: Path) -> None:
        (folder / "old" / "inner").rmdir()
        (folder / "new" / os.fsdecode(b"\xff")).mkdir(parents=True)

    def edit(workspace, ctx):
        (workspace.path / "old" / "inner").mkdir(parents=True)
        with TemporaryDirectory(dir=workspace.path) as own:  # with another name in each attempt
            ctx.call(rearrange, workspace.path)
            assert Path(own).is_dir()
        seen.append(sorted(str(path.relative_to(workspace.path)) for path in workspace.path.rglob("*")))

    seen = []
    assert (reused(after_a_crash(edit)), seen) == (1, [["new", "new/\udcff", "old"]] * 2)


def test_calls_that_are_made_at_once_each_edit_the_files_once():
    def edit(workspace, ctx):
        async def both():
            await asyncio.gather(*(ctx.call_async(append, workspace.path / name) for name in "ab"))

        asyncio.run(both())

    thread = after_a_crash(edit)
    assert committed(thread) == {"a": "x", "b": "x"}
    requests = {call.request_ref for call in thread.calls() if call.status == "completed"}
    assert len({json.loads(blobs.read(thread.id, ref))["workspace_tree"] for ref in requests}) > 1


def test_a_call_that_is_given_an_outer_workspace_is_made_again():
    def edit(workspace, ctx):
        with Workspace(ctx):
            ctx.call(append, workspace.path / "a")

    thread = after_a_crash(edit)
    assert (reused(thread), committed(thread)) == (0, {"a": "x"})


def test_tasks_with_a_workspace_each_keep_their_own_edits():
    def edit(workspace, ctx):
        @tool(version="1")
        async def draft(name: str) -> None:
            await ctx.call_async(append, folders[name] / name)  # within this call's turn

        async def candidate(name):
            with Workspace(ctx) as own:
                folders[name] = own.path
                await asyncio.sleep(0)
                await ctx.call_async(draft, name)
                return files_in(own.path)

        async def both():
            seen.append(await asyncio.gather(*map(candidate, "ab")))

        asyncio.run(both())

    folders, seen = {}, []
    assert (reused(after_a_crash(edit)), seen) == (2, [[{"a": "x"}, {"b": "x"}]] * 2)


def test_a_reused_call_keeps_an_edit_that_left_the_files_size_and_date():
    @tool(version="1")
    def unpack(path: Path, text: str) -> None:
        path.write_text(text)
        os.utime(path, (1_000, 1_000))

    def edit(workspace, ctx):
        for text in "123":
            ctx.call(unpack, workspace.path / "a", text)
        assert ctx.attempt > 1

    assert committed(run(flow_of(edit))) == {"a": "3"}


def test_a_late_call_whose_folder_was_cleared_is_not_recorded_as_complete():
    @tool(version="1")
    def slow(path: Path) -> None:
        if not replaced:
            replaced.append(True)
            pass_time(minutes=1)
            work()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("2")

    replaced = []
    thread = run(flow_of(write(a="1"), lambda workspace, ctx: ctx.call(slow, workspace.path / "b")))

    assert [call.status for call in thread.calls()] == ["lost", "completed"]
    assert committed(thread) == {"a": "1", "b": "2"}


def test_a_call_is_not_reused_on_other_files():
    @tool(version="1")
    def read(path: Path) -> str:
        return path.read_text()

    def edit(workspace, ctx):
        write(a=f"attempt {ctx.attempt}")(workspace, ctx)
        write(b=ctx.call(read, workspace.path / "a"))(workspace, ctx)
        assert ctx.attempt > 1

    assert committed(run(flow_of(edit))) == {"a": "attempt 2", "b": "attempt 2"}


def test_branches_have_files_of_their_own():
    flow, nodes = Flow("forked", Job), []
    for name in ("left", "right"):

        def branch(job, ctx, name=name):
            with Workspace(ctx, at=job.commit) as workspace:
                write(**{name: ""})(workspace, ctx)
                return Job.own.set(workspace.commit(name)) | Job.seen.add(*files_in(workspace.path))

        branch.__name__ = name
        nodes.append(flow.pure(writes=[Job.own, Job.seen])(branch))

    @flow.pure()
    def join(job, ctx):
        return Patch()

    flow.fork(START, to=nodes, join=join)
    flow.chain(nodes[0], join)
    flow.chain(nodes[1], join, END)
    assert run(flow).state["seen"] == ["left", "right"]


def test_no_git_configuration_hook_or_checkout_of_the_user_is_touched(tmp_path, monkeypatch, configure):
    hook = tmp_path / "hooks" / "reference-transaction"
    hook.parent.mkdir()
    hook.write_text(f"#!/bin/sh\ntouch {tmp_path}/hook-ran\n")
    hook.chmod(0o755)
    (tmp_path / "ignore").write_text("*.txt")
    settings = f"[user]\nname = Someone\n[core]\nhooksPath = {hook.parent}\nexcludesFile = {tmp_path}/ignore\n"
    (tmp_path / ".gitconfig").write_text(settings)
    project = tmp_path / "project"
    subprocess.run(["git", "init", "-q", "--template=", project], check=True)
    before, plain = files_in(project / ".git"), dict(os.environ)
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_DIR", str(project / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(project / ".git" / "index"))
    configure(workspaces=project / ".vidima" / "workspaces")

    def edit(workspace, ctx):
        write(**{"a.txt": "a"})(workspace, ctx)
        subprocess.run(["git", "add", "."], cwd=workspace.path, env=plain, capture_output=True)

    thread = run(flow_of(edit))

    assert committed(thread) == {"a.txt": "a"}
    assert Repository(thread.id).git("log", "--format=%an", thread.state["commit"]) == "Vidima\n"
    assert files_in(project / ".git") == before
    assert not (tmp_path / "hook-ran").exists()


def test_the_files_own_attributes_neither_alter_nor_hide_them():
    seen = []

    def look(workspace, ctx):
        seen.extend([(workspace.path / "a").read_bytes(), workspace.diff()])

    run(flow_of(write(a="$Id$ payload\r\n", **{".gitattributes": "* text=auto eol=lf ident -diff"}), look))

    assert seen[0] == b"$Id$ payload\r\n"
    assert "+$Id$ payload" in seen[1]


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        (lambda workspace, ctx: (workspace.path / "lib" / ".git").mkdir(parents=True), "remove lib/.git"),
        (lambda workspace, ctx: workspace.diff(since="--output=x"), "40 hexadecimal digits"),
        (lambda workspace, ctx: workspace.diff(since="a" * 40), "must share VIDIMA_WORKSPACES"),
    ],
)
def test_misuse_fails_the_step_and_says_why(edit, why):
    thread = run(flow_of(edit))
    assert thread.status == "failed"
    assert why in thread.reason


def test_erasing_a_thread_removes_its_workspace_alone():
    flow = flow_of(write(a="1"))
    erased, kept = run(flow), run(flow)

    erase_thread(erased.id, ADMIN, reason="asked to be forgotten")

    assert not Repository(erased.id).path.exists()
    assert committed(kept) == {"a": "1"}


def test_a_node_that_outlives_its_threads_erasure_does_not_make_the_workspace_again():
    flow = flow_of(write(a="1"))
    thread = start(flow)
    late = thread.claim(flow)
    cancel_thread(thread.id, by=ADA, reason="asked to be forgotten")
    erase_thread(thread.id, ADMIN, reason="asked to be forgotten")

    with suppress(LeaseRevoked):
        late.perform()

    assert not Repository(thread.id).path.exists()


def test_an_async_node_opens_a_new_workspace():
    flow = Flow("files", Job)

    @flow.non_idempotent(writes=[Job.commit])
    async def edit(job, ctx):
        with Workspace(ctx) as workspace:
            return Job.commit.set(workspace.commit("Nothing"))

    flow.chain(START, edit, END)
    assert run(flow).status == "completed"
