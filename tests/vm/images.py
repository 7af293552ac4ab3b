"""Builds a guest's disk and initramfs as plain files. Nothing is mounted, and nothing of it runs."""

import lzma
import re
import shutil
import tempfile
import tomllib
from pathlib import Path

from harness import BIN, ROOT, output

CACHE = ROOT / "build/vm"
FILES = Path(__file__).parent / "files"
PACKAGES = (
    "?essential usr-is-merged busybox-static kmod linux-perf mawk passwd procps systemd-sysv udev"
)
ARCHITECTURES = {
    "x86_64": ("amd64", "linux-image-amd64 linux-image-6.12-amd64 gcc-multilib"),
    "aarch64": (
        "arm64",
        "linux-image-arm64 linux-image-6.12-arm64-16k gcc-arm-linux-gnueabihf libc6-dev-armhf-cross",
    ),
}
DRIVERS = "virtio_pci", "virtio_blk", "virtio_console", "crc32c_generic", "ext4"
INIT = """#!/busybox sh
for module in /*.ko; do /busybox insmod $module; done
/busybox mount -t devtmpfs none /dev
until [ -e /dev/vda ]; do /busybox sleep 1; done
/busybox mount -t ext4 /dev/vda /root
exec /busybox switch_root /root /sbin/init
"""


def _patiently(*command, **options):
    return output(*command, timeout=1800, umask=0o022, **options)


def _configure(root):
    """What the packages' own scripts would have done, so far as it is needed."""
    shutil.copytree(FILES, root, symlinks=True, dirs_exist_ok=True)
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    for link, target in {"cc": "gcc", "awk": "mawk"}.items():
        (root / "usr/bin" / link).symlink_to(target)
    (root / "etc/machine-id").touch()
    (root / "var/log/journal").mkdir(parents=True, exist_ok=True)
    _patiently(BIN / "python", "-m", "compileall", "-qq", "-j0", *root.glob("usr/lib/python3*"))
    for modules in root.glob("lib/modules/*"):
        _patiently("/sbin/depmod", "--basedir", root, modules.name)


def _add_wheels(root, machine):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = *project["build-system"]["requires"], *project["project"]["dependencies"]
    platforms = (f"--platform=manylinux{age}_{machine}" for age in ("2014", "_2_28"))
    flags = "--quiet", "--only-binary=:all:", *platforms
    _patiently(BIN / "pip", "download", *flags, "--dest", root / "srv/wheels", *wanted)
    testing = "hypothesis", "pytest", "pytest-timeout"
    _patiently(BIN / "pip", "install", *flags, "--target", root / "srv/pytest", *testing)


def _write_initramfs(root, release, path):
    probe = "/sbin/modprobe", "--dirname", root, "--set-version", release, "--config", "/dev/null"
    modules = re.findall(r"(?m)^insmod (\S+)", output(*probe, "--show-depends", "--all", *DRIVERS))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, module in enumerate(map(Path, dict.fromkeys(modules))):
            unpack = lzma.decompress if module.suffix == ".xz" else bytes
            (folder / f"{number:02}.ko").write_bytes(unpack(module.read_bytes()))
        shutil.copy(root / "bin/busybox", folder)
        (folder / "init").write_text(INIT)
        (folder / "init").chmod(0o755)
        names = "\n".join(entry.name for entry in folder.iterdir())
        output("cpio", "-o", "-H", "newc", "-R", "0:0", "-O", path, input=names, cwd=folder)


def image_for(machine):
    """A folder with `disk`, and a vmlinuz-RELEASE and an initrd-RELEASE for each kernel."""
    if (folder := CACHE / machine).exists():
        return folder
    shutil.rmtree(draft := CACHE / "draft", ignore_errors=True)
    root, (architecture, more) = draft / "root", ARCHITECTURES[machine]
    needed = re.search('^packages="(.*)"', (ROOT / "scripts/setup").read_text(), re.MULTILINE)[1]
    packages = f"{PACKAGES} {needed} {more}".split()
    _patiently(ROOT / "scripts/unpack-packages", root, architecture, *packages)
    _configure(root)
    _add_wheels(root, machine)
    for kernel in root.glob("boot/vmlinuz-*"):
        release = kernel.name.removeprefix("vmlinuz-")
        shutil.copy(kernel, draft)
        _write_initramfs(root, release, draft / f"initrd-{release}")
    _patiently("fakeroot", "/sbin/mke2fs", "-q", "-t", "ext4", "-d", root, draft / "disk", "8G")
    shutil.rmtree(root)
    return draft.rename(folder)
