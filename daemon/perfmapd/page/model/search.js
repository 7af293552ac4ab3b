// What a search means, in every picture: text in any case, or a /pattern/ with flags.
//
// Names are full of brackets and stars, so only what is between slashes is a pattern. A path such
// as /usr/lib is none, since what follows its last slash is no set of flags.

class Search {
  constructor(text) {
    this.text = text.trim();
    this.problem = null;
    const sought = this.text.toLowerCase();
    this.test = (name) => name.toLowerCase().includes(sought);
    this.address = /^0x[0-9a-f]+$/.test(sought) ? BigInt(sought) : null;
    const [, pattern, flags] = /^\/(.+)\/([gimsu]{0,5})$/.exec(this.text) ?? [];
    try {
      const expression = pattern && new RegExp(pattern, flags.replace("g", ""));
      if (expression) this.test = (name) => expression.test(name);
    } catch (error) {
      this.problem = `That pattern is broken: ${error.message.split(": ").pop()}.`;
    }
    this.isOn = Boolean(this.text) && !this.problem;
  }

  finds(...names) {
    return this.isOn && names.some((name) => name && this.test(printable(name)));
  }

  findsFunction({ name, path, files }) {
    return this.finds(name, path, ...files);
  }

  findsMapping({ name, start, end }) {
    return this.finds(name) || (this.address !== null && BigInt(start) <= this.address && this.address < BigInt(end));
  }
}
