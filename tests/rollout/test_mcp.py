"""Tools from MCP servers, over stdio and HTTP."""

import gc
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import mcp_example
import psutil
import pytest
from playing import play, shown
from serving import call, results, serving

from ding_llm import InputError, cli
from ding_llm.config import load_config
from ding_llm.data import Problem
from ding_llm.rollout import MCPServer, Workflows
from ding_llm.rollout.episodes import mcp_transport
from ding_llm.rollout.episodes.mcp_connection import ServerError, parts_of

HERE = Path(__file__).parent
TOKEN = "Zq81xKp03LmT7vRw"
QUESTION = [Problem("Q")]


@pytest.fixture(scope="module")
def url():
    """Of a server that wants the token."""
    app = mcp_example.make_server().streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", f"Bearer {TOKEN}".encode()) not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    with serving(guarded) as base:
        yield f"{base}/mcp"


@pytest.fixture
def remote(url):
    return lambda **settings: MCPServer(url=url, headers={"Authorization": f"Bearer {TOKEN}"}, **settings)


@pytest.fixture
def faulty(tmp_path):
    """`faulty(*args, **settings)` is an entry of `tools`. None of its processes may outlive the test."""

    def entry(*args, **settings):
        command = ["-S", str(HERE / "mcp_faulty.py"), str(tmp_path / "pids"), *args]
        return {"mcp": {"command": sys.executable, "args": command, **settings}}

    entry.pids = lambda: list(map(int, (tmp_path / "pids").read_text().split()))
    yield entry
    gc.collect()
    wait_until_ended(entry.pids())


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_until_ended(pids):
    wait_until(lambda: not any(map(is_alive, pids)))


def by_question(**scripts):
    """A script that says the calls given for a question, one in each turn."""

    def say(prompt):
        (calls,) = [calls for question, calls in scripts.items() if f"<{question}>" in prompt]
        return [*calls, "Done."][prompt.count("</tool_response>")]

    return say, [Problem(f"<{question}>", index=index) for index, question in enumerate(scripts)]


def test_calls_over_http_are_checked_and_answered(remote, scripted):
    said = [call("count", by="2"), call("count", by="x"), call("refuse"), call("flip", point={"x": 1, "y": 2}), "."]
    policy = scripted(said)
    (row,) = play(policy, QUESTION, tools=[remote()])
    counted, mistyped, refused, flipped = results(row)
    assert (counted, mistyped) == ("2", "TypeError: by: 'x' is not of type 'integer'")
    assert refused.endswith("No.\nTry count.") and json.loads(flipped) == {"x": 2, "y": 1}
    assert (row.finish_reason, row.info["tool_calls"], row.info["tool_errors"]) == ("stop", 4, 2)
    text = shown(policy.tokenizer, row)
    assert "Adds to the session's total." in text and "$ref" not in text


@pytest.mark.parametrize(("shared", "totals"), [(False, "111111"), (True, "123456")])
def test_episodes_share_state_only_if_asked(shared, totals, remote, faulty, scripted):
    for server, arguments in (remote(shared=shared), {"by": 1}), (faulty(shared=shared), {}):
        policy = scripted([call("count", **arguments), "."])
        workflows = Workflows(policy.cfg, tools=[server])
        rows = [row for _ in range(2) for row in policy.rollout(QUESTION, 3, workflows=workflows)]
        assert "".join(sorted(results(row)[0] for row in rows)) == totals
        workflows.close()
    assert len(faulty.pids()) == (2 if shared else 12)
    wait_until_ended(faulty.pids())


def test_image_reaches_a_workflow_that_takes_tools(remote, scripted):
    async def workflow(episode, tools):
        (draw,) = tools
        text, image = await episode.call(draw)
        episode.info["seen"] = [draw.schema["function"]["name"], text, image.size, image.getpixel((0, 0))]
        await episode.reply()

    (row,) = play(scripted(["."]), QUESTION, tools=[remote(allowed_tools=["draw"])], workflow=workflow)
    assert row.info["seen"] == ["draw", "A square:", (8, 6), (255, 0, 0)]


def test_every_kind_of_content_is_shown_or_named():
    content = [
        {"type": "resource", "resource": {"uri": "file:///a", "text": "A"}},
        {"type": "resource_link", "uri": "file:///b", "name": "b"},
        {"type": "audio", "data": "", "mimeType": "audio/wav"},
        {"type": "image", "data": "PHN2Zy8+", "mimeType": "image/svg+xml"},
    ]
    assert parts_of({"content": content, "structuredContent": {"n": 1}}) == [
        "A",
        "b: file:///b",
        "[audio/wav content, which cannot be shown]",
        "[image/svg+xml content, which cannot be shown]",
        '{"n": 1}',
    ]


def test_names_that_clash_need_a_prefix(remote, faulty, scripted):
    policy = scripted([call("count", by=5) + call("local_count"), "."])
    with pytest.raises(InputError, match=r"Two tools are named count\..*`prefix`"):
        play(policy, QUESTION, tools=[remote(), faulty()])
    assert results(play(policy, QUESTION, tools=[remote(), faulty(prefix="local_")])[0]) == ["5", "1"]
    with pytest.raises(InputError, match=r"has no tool 'cuont'.*count"):
        play(policy, QUESTION, tools=[faulty(allowed_tools=["cuont"])])


@pytest.mark.parametrize("shared", [False, True])
def test_server_that_dies_costs_only_its_episode(shared, faulty, scripted):
    say, problems = by_question(first=[call("die")], second=[call("reject"), call("structured")])
    policy = scripted(say, "rollout.repeatable=true")
    died, lived = play(policy, problems, tools=[faulty(shared=shared, max_sessions=1)])
    assert (died.finish_reason, died.reward) == ("error", None) and "was lost" in died.info["error"]
    assert results(lived) == ["Error: Not like that", '{"größe": [1, null]}'] and lived.finish_reason == "stop"


@pytest.mark.slow
def test_slow_tool_is_the_models_to_read_and_a_hung_server_is_not(remote, faulty, scripted):
    say, problems = by_question(first=[call("hang")], second=[call("sleep")])
    tools = [remote(allowed_tools=["sleep"]), faulty()]
    hung, slow = play(scripted(say, "rollout.step_timeout_s=1.5"), problems, tools=tools)
    assert hung.finish_reason == "error" and "has not answered" in hung.info["error"]
    assert results(slow) == ["TimeoutError: sleep took over rollout.step_timeout_s=1.5."]


def test_server_that_never_starts_stops_the_run_with_its_output(faulty, scripted):
    policy = scripted(["."], "rollout.step_timeout_s=0.5")
    with pytest.raises(ServerError, match=r"did not start within rollout.step_timeout_s=0.5"):
        play(policy, QUESTION, 20, tools=[faulty("mute", max_sessions=2)])
    assert len(faulty.pids()) <= 4  # The other episodes did not wait again.
    with pytest.raises(ServerError, match=r"(?s)failed to start.*starting with <hidden-secret>\nno database"):
        play(scripted(["."]), QUESTION, tools=[faulty("crash", env={"SERVICE_TOKEN": TOKEN})])


def test_http_server_that_refuses_or_is_absent_stops_the_run(url, scripted):
    with pytest.raises(ServerError, match=r"failed to start.*(401|error response)"):
        play(scripted(["."]), QUESTION, tools=[url])
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ServerError, match="failed to start") as caught:
            play(scripted(["."]), QUESTION, tools=[f"http://127.0.0.1:{unused.getsockname()[1]}/mcp?key={TOKEN}"])
    assert TOKEN not in str(caught.value)


def test_workflow_cannot_hide_a_lost_server(faulty, scripted):
    async def workflow(episode, tools):
        await episode.reply()
        try:
            await episode.call(tools[0])
        except Exception:
            return 0.0

    with pytest.raises(ServerError, match="out of memory"):
        play(scripted(["."]), QUESTION, tools=[faulty(allowed_tools=["die"])], workflow=workflow)


def test_copy_for_a_collector_has_its_own_server(faulty, scripted):
    policy = scripted([call("count"), "."])
    workflows = Workflows(policy.cfg, tools=[faulty(shared=True)])
    assert results(policy.rollout(QUESTION, workflows=workflows)[0]) == ["1"]
    copy = cloudpickle.loads(cloudpickle.dumps(workflows))
    assert results(policy.rollout(QUESTION, workflows=copy)[0]) == ["1"]


def test_secrets_reach_no_file_or_log(faulty, url, text_model, tmp_path, monkeypatch, capfd):
    literal = "open-sesame-now"
    monkeypatch.setenv("FOR_THE_SERVER", TOKEN)
    tools = [
        faulty(env={"SERVICE_TOKEN": "${env:FOR_THE_SERVER}", "DB_PASSWORD": literal}, allowed_tools=["secret"]),
        {"mcp": {"url": url, "headers": {"Authorization": "Bearer ${env:FOR_THE_SERVER}"}, "allowed_tools": ["pid"]}},
    ]
    (tmp_path / "flow.py").write_text(
        "async def ask(episode, tools):\n"
        "    episode.messages.append({'role': 'user', 'content': await episode.call(tools[0])})\n"
        "    await episode.reply()\n"
        "    return episode.sample\n"
    )
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Q"}\n')
    out = tmp_path / "run"
    settings = [f"model.path={text_model()}", f"data.path={tmp_path}/rows.jsonl", f"workflow={tmp_path}/flow.py:ask"]
    settings += ["rollout.samples_per_prompt=2", "rollout.prompts_per_step=1", "rollout.max_new_tokens=2"]
    settings += ["train.steps=1", f"tools={json.dumps(tools)}", f"out={out}"]
    assert not cli.main(["train", *settings])
    written = "".join(file.read_text(errors="replace") for file in out.rglob("*") if file.is_file())
    written += "".join(capfd.readouterr()) + repr(load_config({"tools": tools})) + repr(MCPServer(**tools[0]["mcp"]))
    assert TOKEN not in written and literal not in written
    rollouts = (out / "rollouts.jsonl").read_text()
    assert "DB_PASSWORD" in rollouts and "FOR_THE_SERVER" not in rollouts  # Our variables are not inherited.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either a `command` or a `url`"),
        ({"command": "python server.py"}, "no such program. Its arguments go in `args`"),
        ({"comand": "sh"}, "no key 'comand'.*command"),
        ({"command": "sh", "headers": {"A": "b"}}, "`headers` has no effect"),
        ({"command": "sh", "cwd": "missing"}, "no folder"),
        ({"url": "localhost:8000"}, "url: String should match"),
        ({"url": "http://localhost", "headers": {"Key": TOKEN + "\n"}}, "headers.Key"),
    ],
)
def test_bad_settings_are_refused_before_any_episode(settings, message):
    with pytest.raises(InputError, match=message) as caught:
        Workflows({"tools": [{"mcp": settings}]})
    assert TOKEN not in str(caught.value)


@pytest.mark.slow
def test_official_server_over_stdio(scripted):
    server = MCPServer(command=sys.executable, args=["mcp_example.py"], cwd=HERE)
    rows = play(scripted([call("count", by=2) + call("count", by=3) + call("pid"), "."]), QUESTION, 2, tools=[server])
    assert [results(row)[:2] for row in rows] == [["2", "5"], ["2", "5"]]
    assert not any(is_alive(int(results(row)[2])) for row in rows)


@pytest.mark.slow
def test_interrupt_ends_a_server_in_the_middle_of_a_call(faulty, scripted, tmp_path):
    async def workflow(episode, tools):
        if episode.sample:
            await episode.call(wait_until, (tmp_path / "pids.hangs").exists)
            await episode.reply()
        await episode.call(tools[0])

    def interrupt(prompt):
        raise KeyboardInterrupt

    policy = scripted(interrupt, "rollout.step_timeout_s=600")
    with pytest.raises(KeyboardInterrupt):
        play(policy, QUESTION, 2, tools=[faulty(allowed_tools=["hang"])], workflow=workflow)
    wait_until_ended(faulty.pids())


@pytest.mark.faults
def test_servers_children_end_with_a_process_that_is_killed(faulty, tmp_path):
    # The file is loaded by itself, as its package takes seconds to import.
    code = f"""
import asyncio, runpy, types
from mcp import ClientSession

stdio_streams = runpy.run_path({mcp_transport.__file__!r})["stdio_streams"]

async def hang():
    server = types.SimpleNamespace(**{faulty(env={}, cwd=None)["mcp"]})
    async with stdio_streams(server, bytearray()) as streams, ClientSession(*streams) as session:
        await session.initialize()
        await session.call_tool("hang")

asyncio.run(hang())
"""
    with subprocess.Popen([sys.executable, "-c", code]) as run:
        try:
            wait_until((tmp_path / "pids.hangs").exists)
        finally:
            for process in [*psutil.Process(run.pid).children(), run]:  # As Ray kills an actor.
                process.kill()
    wait_until_ended(faulty.pids())
