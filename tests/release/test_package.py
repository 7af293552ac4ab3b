"""The Debian package, in fresh roots. None runs systemd: the guest of that name tests the units."""

import shutil
import subprocess

import pytest

from harness import ROOT, output, require_root, rows_of, run

RELEASED = "98facc4"
AUTHORITIES = "etc/ssl/certs/ca-certificates.crt"
PLACES = "--state-dir /var/lib/perfmapd"


def patiently(*command, **options):
    return output(*command, timeout=1200, **options)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The package, and the same with a later version."""
    require_root()
    folder = tmp_path_factory.mktemp("packages")
    built = patiently(ROOT / "scripts/package", folder).strip()
    output("dpkg-deb", "--raw-extract", built, unpacked := folder / "unpacked")
    output("sed", "-i", "s/^Version: .*/&.1/", unpacked / "DEBIAN/control")
    output("dpkg-deb", "-Zgzip", "--build", unpacked, later := folder / "later.deb")
    return built, later


class Root:
    """Debian with nothing but apt. Each script has mounts and pids of its own."""

    def __init__(self, path, suite):
        self.path = path
        mirrors = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
        flags = "--quiet", "--variant=apt", "--include=ca-certificates", "--skip=cleanup/apt/lists"
        patiently("mmdebstrap", *flags, suite, path, mirrors.split()[0])
        shutil.copy(f"/{AUTHORITIES}", path / AUTHORITIES)  # for a mirror of PyPI
        (path / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
        (path / "usr/sbin/policy-rc.d").chmod(0o755)

    def attempt(self, script):
        enter = """
            mount --bind . . && cd "$PWD"
            mount -t proc none proc && mount --rbind /sys sys && mount -o remount,bind,ro sys
            exec chroot . env -u XDG_STATE_HOME -u XDG_CACHE_HOME -u VIRTUAL_ENV \
                PATH=/usr/local/bin:/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive sh -ec "$0"
        """
        unshare = "unshare", "--mount", "--pid", "--fork", "--kill-child"
        options = {"cwd": self.path, "timeout": 1200, "stdin": subprocess.DEVNULL}
        return run(*unshare, "sh", "-ec", enter, script, **options)

    def do(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr
        return done.stdout

    def install(self, package):
        shutil.copy(package, self.path / "perfmapd.deb")
        return self.do("apt-get install -qq --no-install-recommends /perfmapd.deb")

    def record(self):
        """Records as the service does, with its config. Gives the samples of `sixty` so far."""
        self.do("""
            perfmapd & until [ -e /run/perfmapd/perfmapd.sock ]; do kill -0 $!; sleep 0.1; done
            /split 1; perfmapctl report >/dev/null; kill $!; wait $!
        """)
        assert self.ask("status")[0]["unmap_source"] == "bcc"
        return next(row["self"] for row in self.ask("report") if row["symbol"] == "sixty")

    def ask(self, question):
        return rows_of(self.do(f"perfmapctl {PLACES} {question} --json"))

    def traces(self):
        found = self.do("find / -xdev -name '*perfmap*' -prune -print").split()
        return [path for path in found if not path.startswith(("/root/", "/perfmapd.deb"))]


@pytest.fixture
def fresh(tmp_path, build):
    def fresh(suite):
        root = Root(tmp_path / suite, suite)
        shutil.copy(build("split.c"), root.path)
        return root

    return fresh


def test_lintian_finds_no_error(packages):
    done = run("lintian", "--fail-on", "error", packages[0], timeout=1200)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("suite", ["bookworm", "trixie"])
def test_it_installs_upgrades_and_purges_with_no_compiler(packages, fresh, suite):
    (root := fresh(suite)).install(packages[0])
    assert root.attempt("command -v cc || command -v gcc || command -v pip").returncode
    root.do("""
        getent group perfmapd
        grep -x 'access_group = "perfmapd"' /etc/perfmapd/config.toml
        test -L /etc/systemd/system/multi-user.target.wants/perfmapd.service
        test ! -L /etc/systemd/system/multi-user.target.wants/perfmapd-push.service
        zgrep -q 'leaks' /usr/share/man/man1/perfmapctl.1.gz
        zgrep -q 'off.*cpu' /usr/share/man/man1/perfmapd.1.gz
        bash -c '. /usr/share/bash-completion/completions/perfmapctl; complete -p perfmapctl'
        ls /usr/lib/perfmapd/site/perfmapd/tracker/__pycache__/tracker.*.pyc
        cd /usr/share/doc/perfmapd/docs
        ls ../CHANGELOG.md ../CONTRIBUTING.md ../config.example.toml ../systemd/perfmapd.service
        echo '# mine' >>/etc/perfmapd/config.toml
    """)
    before = root.record()
    root.do(f"perfmapctl {PLACES} annotate sixty; perfmapctl {PLACES} top --count 1")
    root.do("/usr/lib/perfmapd/bin/python3 -c 'from perfmapd import Client'")
    pushing = root.attempt(f"perfmapctl {PLACES} push --to x --format otlp")
    assert "is no URL" in pushing.stderr

    root.do("apt-get install -qq --no-install-recommends python3-pip")
    for name, cure in (("a.html", "apt install"), ("a.parquet", "pip install")):
        done = root.attempt(export := f"perfmapctl {PLACES} export -o /root/{name}")
        assert (done.returncode, f"sudo {cure}" in done.stderr) == (1, True), done.stderr
        root.do(f"yes | {done.stderr.partition('sudo')[2]}")
        assert "Wrote" in root.do(export)
    for name in ("a.pb.gz", "a.folded", "a.json", "a.data"):
        assert "Wrote" in root.do(f"perfmapctl {PLACES} export -o /root/{name}")
    root.do("rm -r /usr/local/lib/perfmapd")

    root.install(packages[1])
    assert root.record() > before
    assert [gap["cause"] for gap in root.ask("status")[0]["gaps"]] == ["stopped"]

    root.do("apt-get remove -qq perfmapd; grep -x '# mine' /etc/perfmapd/config.toml")
    assert not (root.path / "usr/lib/perfmapd").exists()
    root.install(packages[1])
    assert len(root.ask("status")[0]["gaps"]) == 1
    root.do("apt-get purge -qq perfmapd")
    assert root.traces() == []


def test_it_takes_over_from_the_released_script_and_its_recording(packages, fresh):
    root = fresh("bookworm")
    output("git", "archive", "--prefix=old/", "-o", root.path / "old.tar", RELEASED, cwd=ROOT)
    root.do("""
        tar xf old.tar
        mkdir -p /run/systemd/system /etc/systemd/system /stub && ln -s /bin/true /stub/systemctl
        PATH=/stub:$PATH CFLAGS=-O0 old/scripts/install
        rm -r /run/systemd
        echo '# mine' >>/etc/perfmapd/config.toml
    """)
    before = root.record()
    assert "taken over" in root.install(packages[0])
    root.do("rm -r /opt/perfmapd; grep -x '# mine' /etc/perfmapd/config.toml")
    assert root.do("command -v perfmapd") == "/usr/bin/perfmapd\n"
    assert not (root.path / "etc/systemd/system/perfmapd.service").exists()
    assert root.record() > before
