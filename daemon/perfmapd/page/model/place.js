// What is being looked at. The URL holds all of it, so reloading and Back work.
//
// Every value is a string, and the default is the empty one:
//   since, until                 the window. With `live`, it is the last so many milliseconds
//   base                         two times, with .. between: the window to compare with
//   event, program, pid, tid, unit, container, by, tab, search
//   invert, flat, focus, sort    the flame graph and the table
//   function, path, detail       the chosen function, and which of its tabs is open
//   whole                        read every stack of a long window
//   space, data, heights, box    the address space: its pid, and what is shown of it

class Place {
  constructor(onChange) {
    this.onChange = onChange;
    addEventListener("popstate", onChange);
  }

  get(key) {
    return new URLSearchParams(location.hash.slice(1)).get(key) ?? "";
  }

  // A change that `replaces` is no step for Back, as while typing.
  set(changes, replaces = false) {
    const values = new URLSearchParams(location.hash.slice(1));
    for (const [key, value] of Object.entries(changes)) {
      if (value) values.set(key, value === true ? 1 : value);
      else values.delete(key);
    }
    const hash = String(values).replaceAll("%3A", ":").replaceAll("%2F", "/");
    if (hash !== location.hash.slice(1)) history[replaces ? "replaceState" : "pushState"](null, "", `#${hash}`);
    this.onChange();
  }

  time(key) {
    return Date.parse(this.get(key)) || null;
  }

  get baseline() {
    const [since, until] = this.get("base").split("..").map(Date.parse);
    return since < until ? [since, until] : null;
  }

  static stamp(time) {
    return new Date(time).toISOString();
  }
}
