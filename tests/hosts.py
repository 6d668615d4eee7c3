"""Two machines for a test: network namespaces with a wire between them, and a name each."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

_AS_HOST = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'


@dataclass
class Host:
    name: str
    address: str
    namespace: str | None
    """None where none can be made, as without root. The host is then this machine's loopback."""
    hosts_file: Path | None = None

    @property
    def prefix(self):
        """What goes before a command, to run it there."""
        inside = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "sh", "-c", _AS_HOST]
        return [*inside, self.name, self.hosts_file] if self.namespace else []

    def plug(self, state):
        """Set its end of the wire "up" or "down"."""
        assert ip(f"-n {self.namespace} link set wire {state}")


def ip(words):
    return subprocess.run(["ip", *words.split()], capture_output=True).returncode == 0


@contextmanager
def two_hosts(folder="."):
    """As on Debian, each host knows its own name as 127.0.1.1."""
    hosts = [Host(f"node0{n}", f"10.77.0.{n}", f"instep{os.getpid()}-{n}") for n in (1, 2)]
    with ExitStack() as stack:
        made = bool(shutil.which("ip"))
        for own in hosts:
            if made := made and ip(f"netns add {own.namespace}"):
                stack.callback(ip, f"netns del {own.namespace}")
        made = made and ip(f"link add wire netns {hosts[0].namespace} type veth peer wire netns {hosts[1].namespace}")
        for own, other in (hosts, hosts[::-1]):
            steps = [f"addr add {own.address}/24 dev wire", "link set wire up", "link set lo up"]
            made = made and all(ip(f"-n {own.namespace} {step}") for step in steps)
            own.hosts_file = Path(folder, f"hosts-{own.name}").absolute()
            own.hosts_file.write_text(f"127.0.0.1 localhost\n127.0.1.1 {own.name}\n{other.address} {other.name}\n")
        print("network namespaces:", made)
        yield hosts if made else [Host("localhost", "127.0.0.1", None)] * 2
