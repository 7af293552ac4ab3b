// A call tree as a flame graph shows it: from the programs down or, inverted, from the leaves up.
// Only the branches that are drawn are ever worked out.

class Branch {
  constructor(tree, parent, number) {
    Object.assign(this, { tree, parent, function: tree.functions[number], depth: parent ? parent.depth + 1 : 0 });
  }

  // The heaviest first, so that the hot code is on the left.
  get children() {
    this.found ??= this.findChildren()
      .filter((child) => child.total > 0)
      .sort((one, other) => other.total - one.total || (one.function.key < other.function.key ? -1 : 1));
    return this.found;
  }

  // A short name that holds from one window to the next: FNV-1a of its function.
  get id() {
    let hash = this.isInlined ? 0 : 2166136261;
    for (const character of this.function.key) hash = Math.imul(hash ^ character.codePointAt(0), 16777619);
    return (hash >>> 0).toString(36);
  }

  // From the root to this one.
  get lineage() {
    const line = [];
    for (let branch = this; branch; branch = branch.parent) line.push(branch);
    return line.reverse();
  }

  get path() {
    return this.lineage.slice(1).map(({ id }) => id).join(".");
  }

  // Goes down by one test for each step, as far as there is a way.
  descend(tests) {
    let branch = this;
    for (const test of tests) {
      const child = branch.children.find(test);
      if (!child) break;
      branch = child;
    }
    return branch;
  }

  follow(path) {
    return this.descend(path.split(".").map((id) => (child) => child.id === id));
  }

  through(nodes) {
    const { functionOf, isInlined } = this.tree;
    const leadsTo = (node) => (child) => child.function.number === functionOf[node] && child.isInlined === isInlined[node];
    return this.descend(nodes.map(leadsTo));
  }
}

class CalleeBranch extends Branch {
  constructor(tree, parent = null, node = 0) {
    super(tree, parent, tree.functionOf[node]);
    this.node = node;
    for (const field of ["total", "count", "baseTotal", "self", "selfCount", "isInlined"]) this[field] = tree[field][node];
  }

  findChildren() {
    const { firstChild, nextSibling } = this.tree;
    const children = [];
    for (let node = firstChild[this.node]; node; node = nextSibling[node]) children.push(new CalleeBranch(this.tree, this, node));
    return children;
  }

  // Gives the branch of one of the tree's nodes.
  reach(node) {
    const nodes = [];
    for (; node; node = this.tree.parents[node]) nodes.push(node);
    return this.through(nodes.reverse());
  }
}

class CallerBranch extends Branch {
  // It has the stacks that end at each of `leaves`, which have come as far as `nodes`.
  constructor(tree, parent, number, isInlined) {
    super(tree, parent, number);
    Object.assign(this, { isInlined, leaves: [], nodes: [], total: 0, count: 0, baseTotal: 0 });
  }

  static root(tree) {
    const root = new CallerBranch(tree, null, 0, false);
    tree.self.forEach((self, node) => (self || tree.baseSelf[node]) && root.add(node, node));
    return root;
  }

  add(leaf, node) {
    this.leaves.push(leaf);
    this.nodes.push(node);
    this.total += this.tree.self[leaf];
    this.count += this.tree.selfCount[leaf];
    this.baseTotal += this.tree.baseSelf[leaf];
  }

  findChildren() {
    const { parents, functionOf, isInlined } = this.tree;
    const children = new Map();
    this.leaves.forEach((leaf, index) => {
      const node = this.parent ? parents[this.nodes[index]] : leaf;
      const key = 2 * functionOf[node] + isInlined[node];
      if (node && !children.has(key)) children.set(key, new CallerBranch(this.tree, this, functionOf[node], isInlined[node]));
      if (node) children.get(key).add(leaf, node);
    });
    return [...children.values()];
  }

  // Gives the branch of one of the tree's nodes, by way of the heaviest stack through it.
  reach(node) {
    const nodes = [node];
    for (let branch = new CalleeBranch(this.tree, null, node); branch.children[0]?.total > branch.self; )
      nodes.push((branch = branch.children[0]).node);
    return this.through(nodes.reverse());
  }
}
