"""Hosts with addresses of their own, on a switch that the test builds. Run tests/launch/real_clusters.sh -k network."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jaxtrain.monitoring.timeline import read_starts
from tests.launch import jobs
from tests.launch.real_clusters import (  # noqa: F401
    SETTINGS,
    assert_is_unbroken,
    configure_ssh,
    daemon,
    no_worker_is_left,
    only_loopback,
    output_of,
)
from tests.launch.real_clusters import unbroken as unbroken
from tests.training import column

pytestmark = pytest.mark.timeout(1500)
HOSTS = {f"far{number}": f"10.77.0.{10 + number}" for number in range(3)}
BOOT = 'hostname "$1" && mount --bind "$2/$1.hosts" /etc/hosts && exec "$(command -v sshd)" -D -f "$2/sshd_config"'


def ip(command):
    return output_of("ip", *command.split())


def listeners(host):
    """Each listening address but sshd's."""
    addresses = (line.split()[3] for line in ip(f"netns exec {host} ss -Hltn").splitlines())
    return [each.rpartition(":")[0].strip("[]").removeprefix("::ffff:") for each in addresses if each[-3:] != ":22"]


@pytest.fixture
def ssh(tmp_path):
    """As on Debian, each host knows its own name as 127.0.1.1. Each also has an address that the job does not name."""
    env = configure_ssh(tmp_path, "0.0.0.0", {f"Host {name}\nHostName": name for name in HOSTS})
    table = Path("/etc/hosts")  # real_clusters.sh has mounted a file of its own there.
    with contextlib.ExitStack() as stack:
        stack.callback(table.write_text, before := table.read_text())
        table.write_text(before + "".join(f"{address} {name}\n" for name, address in HOSTS.items()))
        ip("link add switch up type bridge")
        stack.callback(ip, "link delete switch")
        ip("address add 10.77.0.1/24 dev switch")
        for name, address in HOSTS.items():
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"link add {name} up master switch type veth peer name eth0 netns {name}")
            stack.callback(ip, f"link delete {name}")
            for command in ("link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0"):
                ip(f"-n {name} {command}")
            ip(f"-n {name} address add {address.replace('10.77', '10.88')}/24 dev eth0")
            (tmp_path / f"{name}.hosts").write_text(table.read_text().replace(address, "127.0.1.1"))
            inside = "ip", "netns", "exec", name, "unshare", "--uts", "--mount"
            stack.enter_context(daemon(*inside, "sh", "-c", BOOT, "boot", name, tmp_path))
        assert jobs.wait_until(lambda: all(":22" in ip(f"netns exec {name} ss -Hltn") for name in HOSTS), 30)
        yield env


def bytes_through(host):
    return int(ip(f"netns exec {host} cat /sys/class/net/eth0/statistics/tx_bytes"))


def test_a_link_is_cut_and_mended(ssh, tmp_path, unbroken):
    """For less than the heartbeat's limit, which the job sits out; and then for longer, which restarts it."""
    (tmp_path / "hosts").write_text("\n".join(HOSTS))
    out, env = tmp_path / "run", jobs.with_faults(tmp_path, ["0 slow 1"]) | ssh
    arguments = [*SETTINGS, "train.pad_batch=true", "parallel.zero=3", "cluster.heartbeat_timeout_s=20", "--out", out]

    def cut(at_step, seconds):
        assert jobs.wait_until(lambda: (out / "metrics.jsonl").exists() and len(column(out, "step")) >= at_step)
        ip("link set far1 down")
        time.sleep(seconds)
        ip("link set far1 up")

    with (
        jobs.started([jobs.LAUNCH / "ssh.sh", tmp_path / "hosts", *arguments], env) as job,
        ThreadPoolExecutor(1) as pool,
    ):
        ending = pool.submit(jobs.finish, job)
        cut(at_step=2, seconds=3)
        sockets, sent = {name: listeners(name) for name in HOSTS}, bytes_through("far1")
        cut(at_step=14, seconds=120)
        end = ending.result()
    print(end.stdout, end.stderr)
    assert end.returncode == 0 and "3 processes" in end.stdout and "the coordinator is 10.77.0.10:" in end.stdout
    assert [start.from_step for start in read_starts(out, pytest.fail)] == [0, 10]
    assert {name: set(found) for name, found in sockets.items()} == {name: {own} for name, own in HOSTS.items()}
    assert bytes_through("far1") > sent + 10**6
    assert_is_unbroken(out, unbroken)
    assert jobs.wait_until(no_worker_is_left, 20)
    print("The losses differ by", max(abs(a - b) for a, b in zip(column(out, "loss"), unbroken, strict=True)))
