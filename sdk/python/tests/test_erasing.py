"""Erasing a user and removing a tenant, from Python and from the command line."""

import subprocess

import pytest
from berth_sandbox import Client, errors
from conftest import BERTH


@pytest.mark.parametrize("way", ["python", "command line"])
def test_a_user_and_then_their_tenant_are_erased(service, client, way):
    def berth(*args, token=service.token):
        subprocess.run([BERTH, *args], env={**service.env, "BERTH_TOKEN": token}, check=True)

    _, secret = client.create_token(tenant="leaving")
    with Client(service.url, secret) as tenant:
        tenant_id = tenant.identify().tenant_id
        assert tenant_id in [each.id for each in client.tenants()]
        for key in ("ada", "bob"):
            tenant.sandbox(key, template="busybox").snapshot()

        if way == "python":
            tenant.erase_user("ada")
        else:
            berth("user", "erase", "ada", token=secret)
        assert [each.key for each in [*tenant.sandboxes(), *tenant.snapshots()]] == ["bob", "bob"]
        [erasure] = [each for each in tenant.erasures() if each.tenant_id == tenant_id]
        assert (erasure.covers("ada"), erasure.covers("bob")) == (True, False)

    with pytest.raises(errors.ConflictError):
        client.delete_tenant("leaving")
    if way == "python":
        client.delete_tenant("leaving", force=True)
    else:
        berth("tenant", "rm", "leaving", "--force")
    assert tenant_id not in [each.id for each in client.tenants()]
    assert [each.covers("bob") for each in client.erasures(erasure.sequence)] == [True]
