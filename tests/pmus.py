"""Four-CPU machines with PMUs: their sysfs, and what their drivers refuse, after Linux's source."""

import errno
from pathlib import Path

SOFTWARE = {"software/type": "1", "tracepoint/type": "2", "breakpoint/type": "5"}
_INTEL_CORE = {
    "format/event": "config:0-7",
    "format/umask": "config:8-15",
    "format/edge": "config:18",
    "format/ldlat": "config1:0-15",
    "events/cpu-cycles": "event=0x3c",
    "events/instructions": "event=0xc0",
}
_ARM_CORE = {
    "format/event": "config:0-15",
    "format/long": "config1:0",
    "events/cpu_cycles": "event=0x0011",
    "events/l3d_cache": "event=0x002b",
}


def _core(files, name, type, cpus):
    return {f"{name}/{file}": text for file, text in (files | {"type": type, "cpus": cpus}).items()}


INTEL_HYBRID = {
    **_core(_INTEL_CORE, "cpu_core", "4", "0-1"),
    "cpu_core/events/mem-loads": "event=0xcd,umask=0x1,ldlat=3",
    "cpu_core/events/mem-loads-aux": "event=0x03,umask=0x82",
    "cpu_core/events/mem-stores": "event=0xcd,umask=0x2",
    **_core(_INTEL_CORE, "cpu_atom", "8", "2-3"),
    "cpu_atom/events/mem-loads": "event=0xd0,umask=0x5,ldlat=3",
    "cpu_atom/events/mem-stores": "event=0xd0,umask=0x6",
    "power/type": "20",
    "power/cpumask": "0",
    "power/format/event": "config:0-7",
    "power/events/energy-pkg": "event=0x02",
    "power/events/energy-pkg.unit": "Joules",
}
AMD = {
    "cpu/type": "4",
    "cpu/format/event": "config:0-7,32-35",
    "cpu/format/umask": "config:8-15",
    "cpu/events/cpu-cycles": "event=0x76",
    "cpu/events/instructions": "event=0xc0",
    "ibs_op/type": "11",
    "ibs_op/format/cnt_ctl": "config:19",
    "ibs_op/format/l3missonly": "config:16",
}
AMD_FROM_6_14 = AMD | {"ibs_op/format/swfilt": "config2:0"}
ARM_ONE_KIND = _core(_ARM_CORE, "armv8_pmuv3_0", "8", "0-3")
BIG_LITTLE = {
    **_core(_ARM_CORE, "armv8_cortex_a55", "8", "0-1"),
    **_core(_ARM_CORE, "armv8_cortex_a76", "9", "2-3"),
    "arm_dsu_0/type": "20",
    "arm_dsu_0/cpumask": "0",
    "arm_dsu_0/associated_cpus": "0-3",
    "arm_dsu_0/format/event": "config:0-31",
    "arm_dsu_0/events/cycles": "event=0x11",
    "arm_dsu_0/events/l3d_cache": "event=0x2b",
}


class Kernel:
    def __init__(self, folder: Path, files, version=(6, 12), is_for_root=True):
        self.files, self.version, self.is_for_root = SOFTWARE | files, version, is_for_root
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text + "\n")
        types = {name: text for name, text in self.files.items() if name.endswith("/type")}
        self._names = {int(text): name.removesuffix("/type") for name, text in types.items()}

    def _is_on(self, pmu, cpu):
        first, _, last = self.files.get(f"{pmu}/cpus", "0-3").partition("-")
        return int(first) <= cpu <= int(last)

    def _pmu_of(self, event, cpu):
        if event.type not in (0, 3, 4):
            return self._names.get(event.type)
        if chosen := event.type != 4 and event.config[0] >> 32:
            pmu = self._names[chosen]
            return None if pmu.startswith("arm") and self.version < (6, 6) else pmu
        # Type 4 if there is one. Arm's PMUs are each asked in turn.
        arms = (name for name in self._names.values() if name.startswith("armv8"))
        return self._names.get(4) or next((pmu for pmu in arms if self._is_on(pmu, cpu)), None)

    def refusal(self, event, pid, cpu, leader=None):
        if not self.is_for_root and (pid < 0 or not event.exclude_kernel):
            return errno.EACCES
        pmu = self._pmu_of(event, cpu) if event.frequency or event.period else "software"
        if not pmu or not self._is_on(pmu, cpu):
            return errno.ENOENT
        if f"{pmu}/cpumask" in self.files:  # it only counts
            return errno.EINVAL
        if pmu == "ibs_op":
            cannot_filter = event.exclude_kernel and not event.config[2] & 1
            return errno.EINVAL * bool(cannot_filter or event.exclude_guest or event.period % 16)
        if pmu == "cpu_core" and event.config[0] == 0x1CD and not leader:
            return errno.ENODATA
        return errno.EOPNOTSUPP * (event.precise > {"cpu_atom": 2, "cpu_core": 3}.get(pmu, 0))
