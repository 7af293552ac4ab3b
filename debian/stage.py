"""Lays out the package's files under a folder. debian/rules runs it.

    /usr/bin/            the two commands
    /usr/lib/perfmapd/   a virtualenv over the system's Python, for the helpers and for `Client`
        site/            perfmapd, and the libraries that Debian lacks or has too old
        lib/             Zydis, whose soname differs between releases

All that is in site/ keeps to Python's stable ABI, so one package serves Debian 12 and 13.
"""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

HOME = Path("/usr/lib/perfmapd")
LEFT_OUT = ("cffi", "numpy", "pyarrow", "zstandard")  # debian/control names all but pyarrow
PYTHONS = [f"python3.{minor}" for minor in range(11, 21)]
PROJECT = tomllib.loads(Path("pyproject.toml").read_text())["project"]
COMMAND = """\
#!/usr/bin/python3 -Ps
import sys

# The second is where the user puts pyarrow, which is built for one version of Python.
sys.path[:0] = "{home}/site", "/usr/local/lib/perfmapd/python3.%d" % sys.version_info.minor
sys.executable = "{home}/bin/python3"

from {module} import {function}

{function}()
"""


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def link(path: Path, target: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def install_libraries(site: Path) -> None:
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", site
    wanted = [own for own in PROJECT["dependencies"] if not own.startswith(LEFT_OUT)]
    stable = "--only-binary=:all:", "--python-version=3.11", "--implementation=cp", "--abi=abi3"
    subprocess.run([*pip, *stable, *wanted], check=True)
    shutil.rmtree(site / "bin")
    subprocess.run([*pip, "--no-deps", "."], check=True)
    shutil.rmtree(site / "bin")
    for path in site.rglob("*"):
        # One has the folder of this build. The rest are for building and testing those libraries.
        if path.name == "direct_url.json" or path.suffix == ".a":
            path.unlink()
        elif path.is_file():
            path.chmod(0o644)
    for unused in ("psutil/tests", "capstone/include"):
        shutil.rmtree(site / unused, ignore_errors=True)


def make_virtualenv(home: Path) -> None:
    write(home / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = true\n")
    link(home / "bin/python3", "/usr/bin/python3")
    for python in PYTHONS:
        link(home / "lib" / python / "site-packages", "../../site")


def add_zydis(root: Path, home: Path) -> None:
    (module,) = home.glob("site/perfmapd/_elf*.so")
    libraries = subprocess.run(["ldd", module], capture_output=True, text=True, check=True).stdout
    if found := re.search(r"libZydis\S+ => (\S+)", libraries):
        shutil.copy(found[1], home / "lib")
        licence = Path("/usr/share/doc/libzydis-dev/copyright").read_text()
        write(root / "usr/share/doc/perfmapd/copyright.zydis", licence)


def add_commands(root: Path) -> None:
    for name, entry in PROJECT["scripts"].items():
        module, function = entry.split(":")
        text = COMMAND.format(home=HOME, module=module, function=function)
        write(command := root / "usr/bin" / name, text)
        command.chmod(0o755)


def add_help(root: Path) -> None:
    """Makes the man pages and the completions from the commands' own parsers."""
    from argparse_manpage.manpage import Manpage

    from perfmapd.cli import command_line, commands, record
    from perfmapd.cli.commands.completion import script_for

    for parser in (record.parser(), command_line.parser(commands.NAMES)):
        name, summary = parser.prog, (parser.description or "").rstrip(".")
        facts = {"project_name": "perfmapd", "version": PROJECT["version"], "description": summary}
        facts["manual_title"] = "perfmapd's manual"
        write(root / f"usr/share/man/man1/{name}.1", str(Manpage(parser, _data=facts)))
        write(root / "usr/share/bash-completion/completions" / name, script_for(parser, "bash"))
        write(root / f"usr/share/zsh/vendor-completions/_{name}", script_for(parser, "zsh"))


def main() -> None:
    root = Path(sys.argv[1]).absolute()
    home = root / HOME.relative_to("/")
    install_libraries(home / "site")
    make_virtualenv(home)
    add_zydis(root, home)
    add_commands(root)
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(home / "site"))
    add_help(root)


if __name__ == "__main__":
    main()
