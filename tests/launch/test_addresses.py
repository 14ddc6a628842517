"""Which address the coordinator takes. Names are looked up in a table of the test's own."""

import socket

import pytest

from jaxtrain.errors import InputError
from jaxtrain.job import addresses
from jaxtrain.job.launchers import Process
from tests.launch import jobs


@pytest.fixture
def names(monkeypatch):
    table, look_up = {"localhost": ["127.0.0.1"]}, socket.getaddrinfo

    def from_the_table(host, port, **how):
        if not (answers := [host] if host[0].isdigit() else table.get(host)):
            raise socket.gaierror
        return look_up(answers.pop(0) if len(answers) > 1 else answers[0], port, flags=socket.AI_NUMERICHOST, **how)

    monkeypatch.setattr(socket, "getaddrinfo", from_the_table)
    monkeypatch.delenv(addresses.BIND_ADDRESS, raising=False)
    return table


def listening(host, port, local_count=1):
    return addresses.listening_address(Process(0, 2, f"{host}:{port}", local_count=local_count), 30)


def test_it_listens_only_where_the_job_named(names):
    names["node1"], port = ["127.0.1.1"], jobs.free_port()
    assert listening("127.0.0.1", port) == listening("localhost", port) == f"127.0.0.1:{port}"
    assert listening("node1", port, local_count=2) == f"node1:{port}"


def test_a_name_that_is_loopback_only_here_is_refused_if_others_run_elsewhere(names, monkeypatch):
    names["node1"] = ["127.0.1.1"]
    with pytest.raises(InputError, match=r"node1, is only 127\.0\.1\.1 .* `getent hosts node1`"):
        listening("node1", jobs.free_port())
    monkeypatch.setenv(addresses.BIND_ADDRESS, "192.0.2.1:5")
    assert listening("node1", 5) == "192.0.2.1:5"


@pytest.mark.parametrize("host", ["mistyped", "192.0.2.1"])
def test_another_hosts_address_is_refused_at_once(names, host):
    with pytest.raises(InputError, match=f"{host} is no address of this host"):
        listening(host, jobs.free_port())


def test_under_kubernetes_it_waits_for_its_name(names, monkeypatch):
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "0")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    names["pod"], port = ["192.0.2.1", "192.0.2.1", "127.0.0.1"], jobs.free_port()
    assert listening("pod", port, local_count=2) == f"pod:{port}"
