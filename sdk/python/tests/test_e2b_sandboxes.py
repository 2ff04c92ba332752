"""E2B's SDK makes, finds, pauses, copies and ends sandboxes. Each test runs with its two classes."""

import http.client
import uuid
from datetime import datetime, timedelta, timezone

import e2b
import pytest
from berth_sandbox import Client, errors
from conftest import done, eventually

pytestmark = pytest.mark.usefixtures("e2b_variables")


@pytest.fixture(params=["Sandbox", "AsyncSandbox"])
def kind(request, client):
    yield getattr(e2b, request.param)
    for info in client.sandboxes():
        if info.key.startswith("e2b-"):
            client.get(info.key).destroy()


async def output(box, script, **options):
    return (await done(box.commands.run(script, **options))).stdout


async def listed(pages):
    items = []
    while pages.has_next:
        items += await done(pages.next_items())
    return items


def own_info(client, box):
    return next(info for info in client.sandboxes() if info.id == box.sandbox_id)


@pytest.mark.core
async def test_create_connect_list_and_kill(kind, e2b_variables):
    mark = f"a b&c=é%20{uuid.uuid4()}"
    box = await done(kind.create(metadata={"run": mark}, envs={"FRUIT": "plum"}, timeout=600))
    other = await done(kind.create(metadata={"run": mark}))
    assert box.sandbox_domain == e2b_variables["E2B_DOMAIN"]
    assert await output(box, "echo $(whoami) $HOME $PWD $FRUIT") == "user /home/user /home/user plum\n"
    await done(box.files.write("kept", "text"))
    again = await done(kind.connect(box.sandbox_id))
    assert await done(again.files.read("/home/user/kept")) == "text"

    info = await done(box.get_info())
    assert (info.metadata, info.state.value) == ({"run": mark}, "running")
    assert timedelta(seconds=590) < info.end_at - info.started_at < timedelta(seconds=700)
    query = e2b.SandboxQuery(metadata={"run": mark})
    found = await listed(kind.list(query=query, limit=1))
    assert [each.sandbox_id for each in found] == [other.sandbox_id, box.sandbox_id]

    assert await done(box.is_running())
    assert [await done(box.kill()), await done(box.kill()), await done(box.is_running())] == [
        True,
        False,
        False,
    ]
    with pytest.raises(e2b.NotFoundException):
        await done(kind.connect(box.sandbox_id))


@pytest.mark.core
async def test_a_timeout_kills_it(kind, client):
    box = await done(kind.create())
    await done(box.set_timeout(1))
    await eventually(lambda: all(info.id != box.sandbox_id for info in client.sandboxes()))
    assert not await done(box.is_running())


@pytest.mark.core
async def test_a_pause_keeps_processes_until_a_connect(kind):
    box = await done(kind.create())
    sleeper = await done(box.commands.run("sleep 600", background=True, timeout=0))
    await done(sleeper.disconnect())
    await done(box.pause())
    assert (await done(box.get_info())).state.value == "paused"
    assert not await done(box.is_running())
    paused = await listed(kind.list(query=e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED])))
    assert [each.sandbox_id for each in paused] == [box.sandbox_id]
    box = await done(kind.connect(box.sandbox_id))
    assert [process.pid for process in await done(box.commands.list())] == [sleeper.pid]


async def test_a_timeout_can_pause_it_and_traffic_resume_it(kind, client):
    box = await done(kind.create(lifecycle={"on_timeout": "pause", "auto_resume": True}))
    await done(box.files.write("kept", "text"))
    await done(box.set_timeout(1))
    await eventually(lambda: own_info(client, box).state == "paused")
    assert own_info(client, box).expires_at is None
    await done(box.set_paused_retention(7200))
    left = own_info(client, box).expires_at - datetime.now(timezone.utc)
    assert timedelta(seconds=7000) < left <= timedelta(seconds=7200)
    assert await output(box, "cat kept") == "text"


async def test_forks_and_snapshots_have_the_files(kind):
    box = await done(kind.create())
    await done(box.files.write("kept", "before"))
    snapshot = await done(box.create_snapshot())
    copies = await done(box.fork(count=2))
    await done(box.files.write("kept", "after"))
    made = await done(kind.create(snapshot.snapshot_id))
    assert [await output(each, "whoami; cat kept") for each in (*copies, made)] == ["user\nbefore"] * 3
    assert [each.snapshot_id for each in await listed(box.list_snapshots())] == [snapshot.snapshot_id]
    assert [await done(kind.delete_snapshot(snapshot.snapshot_id)) for _ in range(2)] == [True, False]


def test_a_user_cannot_supply_a_named_snapshot(service, tenant):
    sandbox = Client(service.url, tenant.token("ada")).sandbox("ada")
    with pytest.raises(errors.ForbiddenError, match="e2b/"):
        sandbox.snapshot("e2b/x/default/prod-env")


async def test_metrics_show_the_limits_and_the_use(kind, client):
    box = await done(kind.create())
    (sample,) = await done(box.get_metrics())
    assert 0 < sample.mem_used < sample.mem_total == own_info(client, box).limits.memory_bytes


async def test_a_request_gets_no_more_than_its_template_allows(kind, client):
    rules = {"allow_out": ["a.berth.test"], "deny_out": ["0.0.0.0/0"]}
    box = await done(kind.create("networked", network=rules))
    assert own_info(client, box).allow == ["a.berth.test"]
    await done(box.update_network({"allow_internet_access": False}))
    assert own_info(client, box).allow == []
    with pytest.raises(e2b.SandboxException, match="elsewhere.test"):
        await done(box.update_network({**rules, "allow_out": ["elsewhere.test"]}))
    with pytest.raises(e2b.AuthenticationException, match="sudo"):
        await output(box, "true", user="root")
    # On a busy machine, the first sandbox with sudo can take longer than the SDK waits by default.
    rooted = await done(kind.create("task", request_timeout=600))
    assert await output(rooted, "whoami; sudo whoami") == "user\nroot\n"
    assert await output(rooted, "whoami", user="root") == "root\n"


async def test_what_berth_lacks_is_refused_with_its_alternative(kind):
    with pytest.raises(e2b.SandboxException, match="no-such"):
        await done(kind.create("no-such"))
    with pytest.raises(e2b.AuthenticationException, match="berth e2b env"):
        await done(kind.create(api_key="e2b_" + "0" * 40))
    with pytest.raises(e2b.BuildException, match=r"\[templates.NAME\]"):
        e2b.Template.build(e2b.Template().from_base_image(), "mine")


@pytest.mark.core
@pytest.mark.parametrize("is_public", [True, False, None])
async def test_get_host_reaches_a_port(kind, service, client, is_public):
    box = await done(kind.create(network=None if is_public is None else {"allow_public_traffic": is_public}))
    published = list(client.audit(key=own_info(client, box).key, action="port.publish"))
    assert len(published) == (is_public is True)
    await done(box.files.write("page", "hello"))
    server = await done(box.commands.run("python -m http.server 8000", background=True, timeout=0))
    await done(server.disconnect())

    def get(headers):
        connection = http.client.HTTPConnection(service.url.removeprefix("http://"))
        connection.request("GET", "/page", headers={"Host": box.get_host(8000), **headers})
        with connection.getresponse() as reply:
            return reply.status, reply.read()

    await eventually(lambda: get({"E2B-Traffic-Access-Token": box.traffic_access_token}) == (200, b"hello"))
    assert (get({})[0] == 200) == (is_public is not False)
    assert (get({"X-Forwarded-For": "192.0.2.1"})[0] == 200) == (is_public is True)
