"""Builds a guest's system disk and initramfs from Debian's packages, once.

They are plain files: nothing is mounted, and nothing of them runs here. Remove build/vm to have
them made again with today's packages.
"""

import hashlib
import lzma
import os
import re
import shutil
import tempfile
import tomllib
from pathlib import Path

from harness import BIN, ROOT, output

CACHE = ROOT / "build/vm"
UNPACK = ROOT / "scripts/unpack-packages"
OLDER_KERNEL = "6.12.43+deb12-amd64"
PACKAGES = (
    "?essential usr-is-merged busybox-static e2fsprogs kmod linux-perf mawk mount passwd procps "
    "python3 python3-bpfcc libdw1 libzstd1 libzydis4.0 openjdk-17-jre-headless"
)
NEWER_JVMS = "openjdk-21-jre-headless", "openjdk-25-jre-headless"
FOR_THE_SERVICE = "systemd-sysv udev python3-cffi python3-zstandard"
ARCHITECTURES = {
    "x86_64": ("amd64", "linux-image-amd64 linux-image-6.12-amd64 " + FOR_THE_SERVICE),
    "aarch64": ("arm64", "linux-image-arm64 linux-image-6.12-arm64-16k"),
}
DRIVERS = "virtio_pci", "virtio_blk", "virtio_rng", "crc32c_generic", "ext4"
INITRAMFS_INIT = """#!/busybox sh
for module in /*.ko; do /busybox insmod $module; done
/busybox mount -t devtmpfs none /dev
until [ -e /dev/vdb ]; do /busybox sleep 1; done
/busybox mount -t ext4 /dev/vda /root
/busybox mount -t ext4 /dev/vdb /root/srv
exec /busybox switch_root /root $first_program
"""
TESTS_UNIT = """[Service]
ExecStart=/srv/perfmapd/tests/vm/init
StandardOutput=tty
IgnoreSIGPIPE=no
"""
COMMAND = """#!/opt/perfmapd/bin/python
import sys
from {} import {} as main
sys.exit(main())
"""


def patiently(*command, **options):
    return output(*command, timeout=1800, umask=0o022, **options)


def make_disk(folder, disk, size):
    """Makes an ext4 image of a folder, in which root owns every file."""
    disk.unlink(missing_ok=True)
    patiently("fakeroot", "/sbin/mke2fs", "-q", "-t", "ext4", "-d", folder, disk, size)


def _configure(root):
    """Does what the packages' own scripts would have done, so far as it is needed."""
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    (root / "usr/bin/awk").symlink_to("mawk")
    (root / "etc/machine-id").touch()
    for folder in ("srv", "var/log/journal", "etc/systemd/system/multi-user.target.wants"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "etc/systemd/system/tests.service").write_text(TESTS_UNIT)
    (root / "etc/systemd/system/multi-user.target.wants/tests.service").symlink_to(
        "../tests.service"
    )
    patiently(BIN / "python", "-m", "compileall", "-qq", "-j0", *root.glob("usr/lib/python3*"))
    for modules in root.glob("lib/modules/*"):
        patiently("/sbin/depmod", "--basedir", root, modules.name)


def _add_virtualenv(prefix, machine, project):
    """Makes /opt/perfmapd with the libraries and pytest. perfmapd is on the project's disk."""
    (packages := prefix / "lib/python3.11/site-packages").mkdir(parents=True)
    platforms = (f"--platform=manylinux{age}_{machine}" for age in ("2014", "_2_28"))
    flags = "--quiet", "--only-binary=:all:", *platforms, "--target", packages
    patiently(BIN / "pip", "install", *flags, *project["dependencies"], "pytest", "pytest-timeout")
    (packages / "perfmapd.pth").write_text("/srv/site\n")
    (prefix / "pyvenv.cfg").write_text("home = /usr/bin\n")
    (prefix / "bin").mkdir()
    (prefix / "bin/python").symlink_to("/usr/bin/python3")
    for name, entry in (project["scripts"] | {"pytest": "pytest:main"}).items():
        (prefix / "bin" / name).write_text(COMMAND.format(*entry.split(":")))
        (prefix / "bin" / name).chmod(0o755)


def _write_initramfs(root, release, path):
    probe = "/sbin/modprobe", "--dirname", root, "--set-version", release, "--config", "/dev/null"
    modules = re.findall(r"(?m)^insmod (\S+)", output(*probe, "--show-depends", "--all", *DRIVERS))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, module in enumerate(map(Path, dict.fromkeys(modules))):
            unpack = lzma.decompress if module.suffix == ".xz" else bytes
            (folder / f"{number:02}.ko").write_bytes(unpack(module.read_bytes()))
        shutil.copy(root / "bin/busybox", folder)
        (folder / "init").write_text(INITRAMFS_INIT)
        (folder / "init").chmod(0o755)
        names = "\n".join(entry.name for entry in folder.iterdir())
        output("cpio", "-o", "-H", "newc", "-R", "0:0", "-O", path, input=names, cwd=folder)


def _add_older_packages(root):
    """Adds Debian 11's Python 3.9 and bcc 0.18, and a kernel that only the backports still have."""
    older = root / "opt/debian-11", "amd64", "python3", "python3-bpfcc"
    patiently(UNPACK, *older, env=os.environ | {"SUITE": "bullseye"})
    kernel = root.with_name("kernel")
    backports = os.environ | {"SUITE": "bookworm bookworm-backports"}
    patiently(UNPACK, kernel, "amd64", f"linux-image-{OLDER_KERNEL}", env=backports)
    for name in (f"boot/vmlinuz-{OLDER_KERNEL}", f"lib/modules/{OLDER_KERNEL}"):
        (kernel / name).rename(root / name)
    shutil.rmtree(kernel)


def _build(draft, machine, project):
    root, (architecture, more) = draft / "root", ARCHITECTURES[machine]
    patiently(UNPACK, root, architecture, *PACKAGES.split(), *more.split())
    if machine == "x86_64":
        _add_older_packages(root)
    jvms = root / "opt/debian-13", architecture, "dash", *NEWER_JVMS
    patiently(UNPACK, *jvms, env=os.environ | {"SUITE": "trixie"})
    _configure(root)
    _add_virtualenv(root / "opt/perfmapd", machine, project)
    for kernel in root.glob("boot/vmlinuz-*"):
        release = kernel.name.removeprefix("vmlinuz-")
        shutil.copy(kernel, draft)
        _write_initramfs(root, release, draft / f"initrd-{release}")
    make_disk(root, draft / "disk", "4G")
    shutil.rmtree(root)


def system_for(machine):
    """Returns a folder with `disk`, and a vmlinuz-RELEASE and an initrd-RELEASE for each kernel."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    recipe = Path(__file__).read_text() + str(project["dependencies"])
    folder = CACHE / f"{machine}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    if not folder.exists():
        print(f"Building the system disk for {machine}", flush=True)
        for stale in CACHE.glob(f"{machine}-*"):
            shutil.rmtree(stale)
        _build(draft := folder.with_suffix(".draft"), machine, project)
        draft.rename(folder)
    return folder
