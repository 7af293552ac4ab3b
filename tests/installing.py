"""Runs scripts/install, and leaves the machine as it was."""

from harness import ROOT, in_own_pid_namespace, require_program, require_root, rows_of


def check_install_script(folder, python=""):
    """Installs the service, checks it, and gives the path of the command.

    All that it changes goes into overlays, in which systemctl only notes its calls.
    """
    require_root()
    require_program("apt-get")
    script = f"""
        for top in /etc /opt /usr /var; do
            mkdir -p upper$top work$top
            mount -t overlay none $top \
                -o lowerdir=$top,upperdir=$PWD/upper$top,workdir=$PWD/work$top
        done
        cat /etc/resolv.conf >resolv.conf && mount -t tmpfs none /run
        mkdir -p /run/systemd/system /run/systemd/resolve
        cp resolv.conf /run/systemd/resolve/stub-resolv.conf
        printf '#!/bin/sh\\necho "$@" >>%s/calls' $PWD >$(command -v systemctl)
        export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
        export CFLAGS='-O0 -g0' DEB_BUILD_OPTIONS=noopt PIP_COMPILE=no
        PYTHON={python} {ROOT}/scripts/install >&2
        systemd-analyze verify --man=no perfmapd.socket perfmapd.service perfmapd-push.service
        getent group perfmapd >/dev/null
        command -v perfmapd >command
        perfmapd --state-dir state --socket socket --duration 0.2
        perfmapctl --state-dir state status --json
    """
    (status,) = rows_of(in_own_pid_namespace(script, folder, timeout=880))
    assert status["unmap_source"] == "bcc"
    *_, enabling, last = (line for line in (folder / "calls").open() if "push" not in line)
    assert enabling == "enable --quiet perfmapd.service\n"
    assert last.endswith("start perfmapd.service\n")
    config = (folder / "upper/etc/perfmapd/config.toml").read_text()
    assert '\naccess_group = "perfmapd"' in config
    return (folder / "command").read_text().strip()
