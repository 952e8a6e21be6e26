"""A real Slurm of one node, from Debian's packages, which are unpacked and not installed.

It must run inside the private namespaces of lib.processes, since it takes a host name, ports and a mount.
"""

import contextlib
import shutil
import socket
import subprocess
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lib.processes import name_hosts
from lib.programs import ROOT, in_project_shell, output_of
from lib.runs import environment, expect, text_of, wait_until

PACKAGES = "slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge libmunge2 libhwloc15 liblua5.1-0"
LIBRARIES = f"usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
HOST = "node"
# The node claims the hardware that the scripts in jobs/ ask for, so that they are submitted as they are.
CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={scratch}/munge.sock,cred_expire=5
PluginDir={plugins}
StateSaveLocation={scratch}/state
SlurmdSpoolDir={scratch}/spool
SlurmctldPidFile={scratch}/slurmctld.pid
SlurmdPidFile={scratch}/slurmd.pid
TmpFS={scratch}
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=64 RealMemory=524288 Gres=gpu:8
PartitionName=main Nodes=ALL Default=YES
"""


def unpacked_packages() -> Path:
    """Downloads them the first time, so it comes before the private namespaces."""
    unpack = """unpack() {
      mkdir -p "$1/packages" && cd "$1/packages" && apt-get download -qq "${@:2}"
      for package in *.deb; do dpkg -x "$package" "$1"; done
      # A daemon tells what it is by the name that installing would give it.
      for name in slurmctld slurmd slurmstepd; do mv "$1/usr/sbin/$name-wlm" "$1/usr/sbin/$name"; done
    }"""
    return Path(
        output_of(in_project_shell(f'{unpack}; ensure_prefix "$deps/slurm" unpack {PACKAGES}; echo "$deps/slurm"'))
    )


def offer_pmix(scratch: Path) -> bool:
    """Slurm opens PMIx by a name that only libpmix-dev provides. Where libpmix2 is installed, this adds the name."""
    folder = Path("/", LIBRARIES, "pmix2/lib")
    if (folder / "libpmix.so").exists():
        return True
    library = next(folder.glob("libpmix.so.2*"), None)
    if library is None:
        return False
    copy = shutil.copytree(folder, scratch / "pmix", symlinks=True)
    (copy / "libpmix.so").symlink_to(library.name)
    subprocess.run(["mount", "--bind", copy, folder], check=True)
    return True


@dataclass(frozen=True)
class Slurm:
    variables: dict[str, str]
    has_pmix: bool

    def ask(self, *command: str | Path) -> str:
        done = subprocess.run(command, env=self.variables, cwd=ROOT, capture_output=True, text=True, check=False)
        expect(done.returncode == 0, f"{' '.join(map(str, command))}: {done.stderr}")
        return done.stdout.strip()

    def submit(self, log: Path, *words: str | Path) -> "Job":
        return Job(self, self.ask("sbatch", "--parsable", f"--output={log}", *words), log)


@dataclass(frozen=True)
class Job:
    slurm: Slurm
    number: str
    log_file: Path

    def log(self) -> str:
        return text_of(self.log_file)

    def record(self) -> dict[str, str]:
        words = self.slurm.ask("scontrol", "--oneliner", "show", "job", self.number).split()
        return {key: value for key, _, value in (word.partition("=") for word in words)}

    def wait_for_end(self) -> dict[str, str]:
        queue = ("squeue", "--noheader", "--jobs", self.number)
        wait_until(lambda: not self.slurm.ask(*queue), f"the end of job {self.number}", seconds=600, pause=0.5)
        return self.record()


@contextlib.contextmanager
def daemon(command: list[str | Path], variables: dict[str, str], scratch: Path) -> Iterator[None]:
    with (
        (scratch / f"{Path(command[0]).name}.log").open("w") as log,
        subprocess.Popen(command, env=variables, cwd=scratch, stdout=log, stderr=log) as process,
    ):
        try:
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def running_slurm(packages: Path, scratch: Path) -> Iterator[Slurm]:
    socket.sethostname(HOST)
    name_hosts({HOST: "127.0.0.1"}, scratch)
    # Slurm's getaddrinfo finds nothing on a host whose only address is 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    plugins = packages / LIBRARIES / "slurm-wlm"
    (scratch / "slurm.conf").write_text(CONFIGURATION.format(host=HOST, scratch=scratch, plugins=plugins))
    for name in ("state", "spool", *(f"gpu{index}" for index in range(8))):
        (scratch / name).mkdir()
    (scratch / "gres.conf").write_text(f"Name=gpu File={scratch}/gpu[0-7]\n")
    variables = environment(scratch)
    variables["SLURM_CONF"] = str(scratch / "slurm.conf")
    variables["PATH"] = f"{packages}/usr/bin:{packages}/usr/sbin:{variables['PATH']}"
    libraries = [str(plugins.parent), str(plugins), variables.get("LD_LIBRARY_PATH", "")]
    variables["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))
    slurm = Slurm(variables, offer_pmix(scratch))

    slurm.ask("mungekey", "--create", "--keyfile", scratch / "munge.key")
    files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
    munge = [f"--{option}={scratch}/munge.{suffix}" for option, suffix in files.items()]
    with daemon(["munged", "--foreground", "--force", *munge], variables, scratch):
        wait_until((scratch / "munge.sock").exists, "munged")
        with (
            daemon(["slurmctld", "-D"], variables, scratch),
            daemon(["slurmd", "-D", "-d", packages / "usr/sbin/slurmstepd"], variables, scratch),
        ):
            wait_until(lambda: slurm.ask("sinfo", "--noheader", "--format=%T") == "idle", "an idle node", 60, pause=0.5)
            yield slurm
