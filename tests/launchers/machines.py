"""Machines made of namespaces, each with its own network, name and /etc/hosts."""

import contextlib
import functools
import shutil
import subprocess
import time

import pytest

_BOOT = """
ip link set lo up && hostname "$1" && mount --bind "$2" /etc/hosts && echo up && exec cat
"""
_SSH = """#!/bin/sh
until [ "$1" = {name} ]; do shift; done
shift
exec {enter} unshare --mount sh -c "mount --bind {hosts} /etc/hosts || exit; $*"
"""


@functools.cache
def _obstacle():
    if missing := [tool for tool in ("ip", "nsenter", "unshare") if not shutil.which(tool)]:
        return f"it needs {', '.join(missing)}"
    command = ["unshare", "-rnmu", "ip", "link", "add", "type", "veth"]
    return subprocess.run(command, capture_output=True, text=True).stderr.strip()


class Machine:
    """As on Debian, it resolves its own name to 127.0.1.1. It can reach nothing until wired."""

    def __init__(self, stack, directory, name, beside=None):
        if _obstacle():
            pytest.skip(f"cannot make namespaces here: {_obstacle()}")
        self.name = name
        self.home = directory / "home"  # shared, as on a cluster
        self.home.mkdir(exist_ok=True)
        self._hosts = directory / f"{name}.hosts"
        self._hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        unshare = [*beside.prefix, "unshare", "-nmu"] if beside else ["unshare", "-rnmu"]
        command = [*unshare, "sh", "-c", _BOOT, "boot", name, self._hosts]
        keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(keeper)
        stack.callback(keeper.kill)
        assert keeper.stdout.readline() == b"up\n"
        self.pid = keeper.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--preserve-credentials"]
        self.prefix += ["--user", "--net", "--mount", "--uts", "--wd"]

    def ip(self, *commands):
        subprocess.run(
            [*self.prefix, "ip", "-b", "-"], input="\n".join(commands).encode(), check=True
        )

    def wait_for_carrier(self, interface):
        """The kernel reports it up to a second late, and UCX ignores the interface till then."""
        show = [*self.prefix, "ip", "link", "show", interface]
        while b"state UP" not in subprocess.check_output(show):
            time.sleep(0.05)

    def learn(self, name, address):
        with self._hosts.open("a") as hosts:
            hosts.write(f"{address} {name}\n")

    def ssh_to(self, other):
        """A program that stands in for ssh, also in a PID namespace that cannot see `other`."""
        script = self.home / "ssh"
        enter = "nsenter"
        for kind in ("net", "uts"):
            handle = self.home / f"{other.name}.{kind}"
            handle.touch()
            bind = ["mount", "--bind", f"/proc/{other.pid}/ns/{kind}", handle]
            subprocess.run([*self.prefix, *bind], check=True)
            enter += f" --{kind}={handle}"
        script.write_text(_SSH.format(name=other.name, enter=enter, hosts=other._hosts))
        script.chmod(0o700)
        return script

    def add_dead_end(self, address):
        """An interface that has the default route, and leads nowhere."""
        self.ip(
            "link add out type veth peer name void",
            f"address add {address}/24 dev out",
            "link set out up",
            "link set void up",
            "route add default dev out",
        )


@contextlib.contextmanager
def one_machine(directory):
    with contextlib.ExitStack() as stack:
        yield Machine(stack, directory, "node01")


@contextlib.contextmanager
def two_machines(directory):
    """node01 and node02 share 10.9.0.0/24. Each also has 172.17.0.1, as Docker hosts do."""
    with contextlib.ExitStack() as stack:
        first = Machine(stack, directory, "node01")
        second = Machine(stack, directory, "node02", beside=first)
        first.ip(f"link add wire type veth peer name wire netns {second.pid}")
        for number, (machine, other) in enumerate([(first, second), (second, first)], 1):
            machine.add_dead_end("172.17.0.1")
            machine.ip(f"address add 10.9.0.{number}/24 dev wire", "link set wire up")
            other.learn(machine.name, f"10.9.0.{number}")
        yield first, second
