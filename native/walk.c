#include "walk.h"

#include <linux/perf_event.h>

#define MOST_FRAMES 1024
#define LARGEST_STACK (64ull << 20)
#define PROOF_FRAMES 8

// A step gives one of these, or an ending.
enum { AWAITED = 0, STEPPED = 1 };

struct frame {
    uint64_t values[CFA + 1], known;  // the second has a bit for each
    uint64_t floor;                   // the stack pointer, or the least that it can be
    uint32_t link;                    // beyond the copy: how much of the kernel's chain has been used
    int beyond;                       // and how it ends if that will not serve
    bool is_exact;                    // its pc is no return address
};

struct walk {
    const struct guide *guide;
    const struct user_state *state;
    struct frame frame;
    uint32_t depth;
    bool tries_small_frames;
    uint32_t tried_at;  // the depth at which it first took one
};

static bool knows(const struct frame *frame, unsigned reg) { return frame->known >> reg & 1; }

static void set(struct frame *frame, unsigned reg, uint64_t value) {
    frame->values[reg] = value;
    frame->known |= 1ull << reg;
}

static bool load(const struct walk *w, uint64_t address, uint64_t *value) {
    uint64_t at = address - w->state->registers[w->guide->machine.sp], size = w->state->stack_size;
    if (at >= size || size - at < sizeof *value) return false;
    memcpy(value, w->state->stack + at, sizeof *value);
    return true;
}

// Why an address is not in the copy.
static int ending_at(const struct walk *w, uint64_t address) {
    bool is_above = address - w->state->registers[w->guide->machine.sp] < LARGEST_STACK;
    return is_above && w->state->is_cut ? PM_ENDS_DEEPER : PM_ENDS_UNCOPIED;
}

static bool lacks_bytes(int result) { return result == PM_ENDS_DEEPER || result == PM_ENDS_UNCOPIED; }

static int evaluate(const struct walk *w, struct term term, uint64_t *value) {
    if (!knows(&w->frame, term.base)) return PM_ENDS_UNKNOWN;
    *value = w->frame.values[term.base] + (uint64_t)(int64_t)term.offset;
    return !term.is_load || load(w, *value, value) ? STEPPED : ending_at(w, *value);
}

static const struct rule *find(const struct walk *w, uint64_t pc, bool is_return) {
    return w->guide->find(w->guide->context, pc, is_return);
}

static int return_to(struct walk *w, uint64_t address) {
    set(&w->frame, PC, address & w->guide->machine.address_mask);
    w->frame.is_exact = false;
    return STEPPED;
}

static int find_cfa(const struct walk *w, const struct rule *rule, uint64_t *cfa) {
    const struct machine *m = &w->guide->machine;
    // An arm64 frame record can be anywhere in its frame, so crossing by one loses the stack pointer.
    if (!knows(&w->frame, m->sp) && rule->cfa.base == m->sp && rule->flags & RULE_HAS_RECORD)
        return evaluate(w, (struct term){.base = m->fp, .offset = -rule->record_offset}, cfa);
    int result = evaluate(w, rule->cfa, cfa);
    if (result == STEPPED) *cfa += (uint64_t)(int64_t)rule->cfa_addend;
    return result;
}

static int by_terms(struct walk *w, const struct rule *rule) {
    struct frame *frame = &w->frame;
    unsigned sp = w->guide->machine.sp;
    uint64_t cfa, values[MOST_SAVES], found = 0, missing = 0;
    int result = find_cfa(w, rule, &cfa);
    if (result != STEPPED) return result;
    set(frame, CFA, cfa);
    for (unsigned i = 0; i < rule->count; i++) {
        struct term save = rule->saves[i];
        if ((result = evaluate(w, save, &values[i])) == STEPPED) found |= 1ull << save.target;
        else if (save.target == PC || save.target == sp) return result;
        // In an epilogue, tables still point to the slots that have been popped.
        else if (result == PM_ENDS_UNKNOWN || values[i] >= frame->floor) missing |= 1ull << save.target;
    }
    if (!(found >> PC & 1)) return PM_ENDS_UNKNOWN;
    set(frame, sp, cfa);
    for (unsigned i = 0; i < rule->count; i++)
        if (found >> rule->saves[i].target & 1) set(frame, rule->saves[i].target, values[i]);
    frame->known &= ~missing;
    bool is_signal = rule->flags & RULE_IS_SIGNAL;  // whose handler may have a stack of its own
    if (!is_signal && frame->values[sp] < frame->floor + !frame->is_exact) return PM_ENDS_UNKNOWN;
    frame->floor = frame->values[sp];
    return_to(w, frame->values[PC]);
    frame->is_exact = is_signal;
    return STEPPED;
}

// The kernel's walk is not held to the copy. Ours can go on by it, if it passed through this record.
static bool join_chain(struct walk *w, uint64_t record) {
    uint64_t at = w->state->registers[w->guide->machine.fp];
    uint32_t link = 0;
    while (link < w->state->chain_size && at != record && load(w, at, &at)) link++;
    if (at != record || link == w->state->chain_size) return false;
    w->frame.known = 0;
    w->frame.link = link + 1;
    w->frame.beyond = ending_at(w, record);
    return return_to(w, w->state->chain[link]);
}

static int by_frame_pointer(struct walk *w, bool may_change_stacks) {
    const struct machine *m = &w->guide->machine;
    struct frame *frame = &w->frame;
    if (frame->link)
        return frame->link < w->state->chain_size ? return_to(w, w->state->chain[frame->link++]) : frame->beyond;
    uint64_t record = frame->values[m->fp], outer, address;
    if (!knows(frame, m->fp) || record % 8) return PM_ENDS_UNKNOWN;
    bool is_above = record - frame->floor < LARGEST_STACK;
    if (!load(w, record, &outer) || !load(w, record + 8, &address)) {
        if ((is_above || may_change_stacks) && join_chain(w, record)) return STEPPED;
        return is_above ? ending_at(w, record) : PM_ENDS_UNKNOWN;
    }
    if (!is_above) return PM_ENDS_UNKNOWN;
    frame->known = 0;
    frame->floor = record + 16;
    set(frame, m->fp, outer);
    if (!m->lr) set(frame, m->sp, frame->floor);
    return return_to(w, address);
}

// Takes the frame to have `padding` bytes and no more, if that leads to a call which could have come here.
static int by_small_frame(struct walk *w, const struct frame *from, unsigned padding) {
    const struct machine *m = &w->guide->machine;
    uint64_t address = from->values[m->lr], slot = from->values[m->sp] + padding;
    if (!knows(from, m->sp) || (m->lr ? padding : !load(w, slot, &address))) return PM_ENDS_UNKNOWN;
    const struct rule *rule = find(w, address & m->address_mask, true);
    if (!rule) return AWAITED;
    if (rule->kind != RULE_TERMS || !(rule->flags & RULE_AFTER_INDIRECT)) return PM_ENDS_UNKNOWN;
    w->frame = *from;
    if (!m->lr) set(&w->frame, m->sp, w->frame.floor = slot + 8);
    w->tried_at = w->tried_at ?: w->depth;
    return return_to(w, address);
}

// A leaf may have no frame, and CPython's stubs have one word and no frame pointer.
static int out_of_generated(struct walk *w) {
    const struct frame from = w->frame;
    int result = by_frame_pointer(w, false), other = PM_ENDS_UNKNOWN;
    if (!w->tries_small_frames || from.link) return result;
    const struct rule *rule = NULL;
    if (result == STEPPED && !(rule = find(w, w->frame.values[PC], true))) return AWAITED;
    if (rule && rule->kind == RULE_GENERATED) return result;
    const struct machine *m = &w->guide->machine;
    bool has_saved_link = rule && m->lr && w->frame.values[PC] == (from.values[m->lr] & m->address_mask);
    if (from.is_exact && !has_saved_link) other = by_small_frame(w, &from, 0);
    if (other == PM_ENDS_UNKNOWN && (!rule || rule->kind == RULE_NO_FRAME)) other = by_small_frame(w, &from, 8);
    return other == PM_ENDS_UNKNOWN ? result : other;
}

static int step(struct walk *w, const struct rule *rule) {
    const struct frame *frame = &w->frame;
    unsigned fp = w->guide->machine.fp;
    switch (rule->kind) {
    case RULE_OUTERMOST: return PM_ENDS_AT_ENTRY;
    case RULE_GENERATED: return out_of_generated(w);
    case RULE_FRAME_POINTER:
        // Both ABIs mark the outermost frame with a frame pointer of 0.
        return !frame->is_exact && knows(frame, fp) && !frame->values[fp] ? PM_ENDS_AT_ENTRY : by_frame_pointer(w, true);
    case RULE_TERMS: {
        int result = frame->link ? frame->beyond : by_terms(w, rule);
        // A prologue saves the record before it points to it.
        bool is_linked = rule->flags & RULE_HAS_RECORD && (!frame->is_exact || rule->cfa.base == fp);
        return lacks_bytes(result) && is_linked ? by_frame_pointer(w, true) : result;
    }
    default: return PM_ENDS_UNKNOWN;
    }
}

static void add(struct buffer *callers, uint64_t word) { buffer_add(callers, &word, sizeof word); }

static int walk_once(struct walk *w, struct buffer *callers) {
    w->frame = (struct frame){
        .known = (2ull << PC) - 1, .floor = w->state->registers[w->guide->machine.sp], .is_exact = true};
    memcpy(w->frame.values, w->state->registers, sizeof w->state->registers);
    for (w->depth = 1; w->depth <= MOST_FRAMES; w->depth++) {
        const struct rule *rule = find(w, w->frame.values[PC], !w->frame.is_exact);
        if (!rule) return AWAITED;
        if (rule->kind == RULE_NO_FRAME) return PM_ENDS_UNKNOWN;
        if (w->depth > 1) {
            // No call precedes the trampoline that a handler returns to.
            if (w->frame.is_exact || rule->flags & RULE_IS_SIGNAL) add(callers, PERF_CONTEXT_USER);
            add(callers, w->frame.values[PC]);
        }
        int result = step(w, rule);
        if (result != STEPPED) return result;
    }
    return PM_ENDS_DEEPER;
}

int walk(const struct guide *guide, const struct user_state *state, struct buffer *callers) {
    struct walk w = {.guide = guide, .state = state, .tries_small_frames = true};
    size_t size = callers->size;
    int ending = walk_once(&w, callers);
    // A dead return address can pass for a small frame's. What follows from it has to bear it out.
    bool is_borne_out = ending == PM_ENDS_AT_ENTRY || (lacks_bytes(ending) && w.depth > w.tried_at + PROOF_FRAMES);
    if (!w.tried_at || ending == AWAITED || is_borne_out) return ending;
    callers->size = size;
    w.tries_small_frames = false;
    return walk_once(&w, callers);
}
