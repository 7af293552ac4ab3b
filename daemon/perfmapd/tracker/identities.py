"""Tracks each process's credentials and cgroup, and which user could have ptraced it.

Nothing reports a change of credentials. So a process is taken to have had an owner only between two
readings that show that owner, with no exec and no loss of events between them.
"""

from functools import lru_cache

from perfmapd.model import events
from perfmapd.model.events import Credentials, Identity
from perfmapd.model.facts import IdentityFact, Ownership
from perfmapd.model.recent import Recent
from perfmapd.tracker.exec_loader import LONGEST_EXEC_NS
from perfmapd.tracker.process_table import LiveProcess, ProcessTable

_MAX_CGROUPS = 4096


@lru_cache(256)
def _owner(credentials: Credentials) -> tuple[int, int] | None:
    """Returns the uid and gid that may ptrace it, by the rules of __ptrace_may_access."""
    (uid, *_), (gid, *_), is_capable, is_dumpable = credentials
    is_plain = credentials[:2] == ((uid,) * 3, (gid,) * 3)
    return (uid, gid) if is_plain and is_dumpable and not is_capable else None


class Identities:
    """Turns readings from the probe and from /proc into identities and intervals of ownership."""

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._cgroups: Recent[int, str] = Recent(_MAX_CGROUPS)  # by id
        # By cgroup id: the facts that wait for its name.
        self._unnamed: dict[int, list[tuple[LiveProcess, IdentityFact]]] = {}

    def inherit(self, child: LiveProcess, parent: LiveProcess, time_ns: int) -> None:
        if parent.identity:
            self._identify(child, time_ns, parent.identity.identity)
        # One whose name has yet to come must be waited for again.
        child.cgroup_id = 0 if parent.cgroup_id in self._unnamed else parent.cgroup_id

    def on_observed(self, process: LiveProcess, event: events.Observed) -> None:
        """Takes the probe's reading, which has the cgroup's id but not its name."""
        time_ns, _, credentials, id, is_beginning, is_ending = event
        since_ns = process.mm_binding.since_ns
        is_from_start = is_beginning and since_ns > self._table.lossy_until_ns
        if is_from_start and (late := process.ownership) and late.since_ns > since_ns:
            # A reading of /proc came first. It is taken back, for an interval that begins sooner.
            process.ownership = late._replace(until_ns=0)
            self._table.disown(process)
        self._own(process, credentials, since_ns if is_from_start else time_ns, time_ns)
        process.observed_ns, process.is_ending = time_ns, is_ending

        known = process.identity.identity if process.identity else Identity(credentials, None, {})
        if process.identity and id == process.cgroup_id and credentials == known.credentials:
            return
        cgroup, has_moved = known.cgroup, id != process.cgroup_id
        if has_moved:
            cgroup = self._cgroups.get(id, None if process.cgroup_id else cgroup)
        process.cgroup_id = id
        is_new_cgroup = has_moved and id not in self._cgroups
        identity = Identity(credentials, cgroup, known.namespaces)
        if is_new_cgroup or not process.identity or identity != known:
            fact = self._identify(process, time_ns, identity)
            if is_new_cgroup or id in self._unnamed:
                self._unnamed.setdefault(id, []).append((process, fact))

    def on_identified(self, process: LiveProcess, event: events.Identified) -> None:
        """Takes a reading of /proc, unless an exec or the probe's reading has overtaken it."""
        if event.read_since_ns <= max(process.mm_binding.since_ns, process.observed_ns):
            return  # it may be of an earlier program, or an earlier cgroup
        if event.read_since_ns - process.observed_ns >= LONGEST_EXEC_NS:
            process.is_ending = False  # its exec has failed
        credentials = event.identity.credentials
        # To /proc, a process that has let go of its space is not dumpable.
        if credentials.is_dumpable or not process.is_ending:
            self._own(process, credentials, event.time_ns, event.read_since_ns)
        if not process.identity or process.identity.identity != event.identity:
            self._identify(process, event.time_ns, event.identity)
        self._table.procfs_requests.newcomers.discard(event.pid)

    def unnamed_cgroups(self) -> set[int]:
        return set(self._unnamed)

    def on_cgroup_named(self, event: events.CgroupNamed) -> None:
        waiting = self._unnamed.pop(event.id, [])
        if event.name is None:
            return
        self._cgroups.put(event.id, event.name)
        for process, fact in waiting:
            named = fact._replace(identity=fact.identity._replace(cgroup=event.name))
            self._table.facts.identities.append(named)
            if process.identity is fact:
                process.identity = named

    def _identify(self, process: LiveProcess, time_ns: int, identity: Identity) -> IdentityFact:
        process.identity = fact = IdentityFact(process.fact.id, time_ns, identity)
        process.space.backings.namespace = identity.namespaces.get("ipc", 0)
        if process.space.owner != (owner := identity.credentials.uids[0]):
            process.space.owner = owner
            self._table.changed_spaces.add(process.space)
        self._table.facts.identities.append(fact)
        return fact

    def _own(
        self, process: LiveProcess, credentials: Credentials, since_ns: int, until_ns: int
    ) -> None:
        """Extends the interval of ownership if its owner is the same, or else starts another."""
        owner, known = _owner(credentials), process.ownership
        is_same = known and (known.uid, known.gid) == owner
        if known and owner and is_same and known.until_ns > self._table.lossy_until_ns:
            until_ns = max(known.until_ns, until_ns)
            process.ownership = Ownership(known.process, known.since_ns, until_ns, *owner)
        else:
            self._table.disown(process)
            if owner:
                until_ns = max(since_ns, until_ns)
                process.ownership = Ownership(process.fact.id, since_ns, until_ns, *owner)
        if process.ownership:
            self._table.facts.ownerships.append(process.ownership)
