#include "unwind/frame.h"

#define MAX_FRAMES 1024
#define PROOF_FRAMES 8

static bool lacks_bytes(int result) {
    return result == PM_ENDS_DEEPER || result == PM_ENDS_UNCOPIED || result == PM_ENDS_FALLBACK;
}

static int evaluate(const struct walk *w, struct term term, uint64_t *value) {
    if (!knows(&w->frame, term.base))
        return PM_ENDS_UNKNOWN;
    *value = w->frame.values[term.base] + (uint64_t)(int64_t)term.offset;
    return !term.is_load || load(w, *value, value) ? STEPPED : ending_at(w, *value);
}

static const struct rule *find(const struct walk *w, uint64_t pc, bool is_return) {
    return w->guide->find(w->guide->context, pc, is_return);
}

static const struct rule *read_generated(const struct walk *w, uint64_t pc, bool is_return) {
    static const struct rule unknown = {.kind = RULE_UNKNOWN};
    return w->guide->read ? w->guide->read(w->guide->context, pc, is_return) : &unknown;
}

static int find_cfa(const struct walk *w, const struct rule *rule, uint64_t *cfa) {
    const struct machine *m = &w->guide->machine;
    // An arm64 frame record can be anywhere in its frame, so crossing by one loses the stack
    // pointer.
    if (!knows(&w->frame, m->sp) && rule->cfa.base == m->sp && rule->flags & RULE_HAS_RECORD)
        return evaluate(w, (struct term){.base = m->fp, .offset = -rule->record_offset}, cfa);
    int result = evaluate(w, rule->cfa, cfa);
    if (result == STEPPED)
        *cfa += (uint64_t)(int64_t)rule->cfa_addend;
    return result;
}

static int by_terms(struct walk *w, const struct rule *rule) {
    struct frame *frame = &w->frame;
    unsigned sp = w->guide->machine.sp;
    uint64_t cfa;
    uint64_t values[MAX_SAVES];
    uint64_t found = 0;
    uint64_t missing = 0;
    int result = find_cfa(w, rule, &cfa);
    if (result != STEPPED)
        return result;
    set(frame, CFA, cfa);
    for (unsigned i = 0; i < rule->count; i++) {
        struct term save = rule->saves[i];
        result = evaluate(w, save, &values[i]);
        if (result == STEPPED)
            found |= 1ull << save.target;
        else if (save.target == PC || save.target == sp)
            return result;
        // In an epilogue, tables still point to the slots that have been popped.
        else if (result == PM_ENDS_UNKNOWN || values[i] >= frame->floor)
            missing |= 1ull << save.target;
    }
    if (!(found >> PC & 1))
        return PM_ENDS_UNKNOWN;
    set(frame, sp, cfa);
    for (unsigned i = 0; i < rule->count; i++)
        if (found >> rule->saves[i].target & 1)
            set(frame, rule->saves[i].target, values[i]);
    frame->known &= ~missing;
    if (rule->flags & RULE_IS_READ)
        frame->known &= 1ull << PC | 1ull << sp | 1ull << w->guide->machine.fp;
    bool is_signal = rule->flags & RULE_IS_SIGNAL;  // whose handler may have a stack of its own
    if (!is_signal && frame->values[sp] < frame->floor + !frame->is_exact)
        return PM_ENDS_UNKNOWN;
    frame->floor = frame->values[sp];
    return_to(w, frame->values[PC]);
    frame->is_exact = is_signal;
    return STEPPED;
}

// The kernel's walk is not held to the copy. Ours can go on by it, if it passed through this
// record.
static bool join_chain(struct walk *w, uint64_t record) {
    uint64_t at = w->state->registers[w->guide->machine.fp];
    uint32_t link = 0;
    while (link < w->state->chain_size && at != record && load(w, at, &at))
        link++;
    if (at != record || link == w->state->chain_size)
        return false;
    w->frame.known = 0;
    w->frame.link = link + 1;
    w->frame.beyond = ending_at(w, record);
    return return_to(w, w->state->chain[link]);
}

static int by_frame_pointer(struct walk *w, bool may_change_stacks) {
    const struct machine *m = &w->guide->machine;
    struct frame *frame = &w->frame;
    if (frame->beyond)
        return frame->link < w->state->chain_size ? return_to(w, w->state->chain[frame->link++])
                                                  : frame->beyond;
    uint64_t record = frame->values[m->fp];
    uint64_t outer;
    uint64_t address;
    if (!knows(frame, m->fp) || record % 8)
        return PM_ENDS_UNKNOWN;
    bool is_above = record - frame->floor < LARGEST_STACK;
    if (!load(w, record, &outer) || !load(w, record + 8, &address)) {
        if ((is_above || may_change_stacks) && join_chain(w, record))
            return STEPPED;
        return is_above ? ending_at(w, record) : PM_ENDS_UNKNOWN;
    }
    if (!is_above)
        return PM_ENDS_UNKNOWN;
    frame->known = 0;
    frame->floor = record + 16;
    set(frame, m->fp, outer);
    if (!m->lr)
        set(frame, m->sp, frame->floor);
    return return_to(w, address);
}

static int by_rule(struct walk *w, const struct rule *rule) {
    int result = w->frame.beyond ?: by_terms(w, rule);
    return lacks_bytes(result) && rule->flags & RULE_IS_LINKED ? by_frame_pointer(w, true) : result;
}

enum finding { UNDECIDED, YES, NO };  // the first: a rule is awaited

// Whether the stack is free of return addresses, from the frame's floor up to `end`. The hasty test
// takes any pointer to code for one.
static enum finding is_free_of_returns(const struct walk *w, uint64_t end, bool is_hasty) {
    enum finding finding = YES;
    for (uint64_t at = w->frame.floor, word; at < end && load(w, at, &word); at += 8) {
        word &= w->guide->machine.address_mask;
        // An adapter may leave a copy of the frame's own pc. A recursion's outermost call is from
        // elsewhere.
        if (word == w->frame.values[PC] || !w->guide->is_code(w->guide->context, word - 1))
            continue;
        if (is_hasty)
            return NO;
        const struct rule *rule = find(w, word, true);
        if (!rule)
            finding = UNDECIDED;
        else if (rule->kind != RULE_NO_FRAME)
            return NO;
    }
    return finding;
}

// Whether the frame pointer leads to the very next caller. Were it that of an outer frame, this
// one's return address would lie below the record, or in the link register.
static enum finding skips_no_caller(const struct walk *w, bool is_hasty) {
    const struct machine *m = &w->guide->machine;
    const struct frame *frame = &w->frame;
    uint64_t record = frame->values[m->fp];
    uint64_t address;
    if (!knows(frame, m->fp) || record % 8 || record - frame->floor >= LARGEST_STACK)
        return NO;
    if (m->lr && frame->is_exact &&
        (!load(w, record + 8, &address) || (address ^ frame->values[m->lr]) & m->address_mask))
        return NO;
    return is_free_of_returns(w, record, is_hasty);
}

// Whether the stack pointer is as the frame left it. A JVM's interpreter extends its caller's
// frame.
static enum finding has_own_stack_pointer(const struct walk *w, const struct rule *rule) {
    const struct machine *m = &w->guide->machine;
    const struct frame *frame = &w->frame;
    if (!frame->unread_pc || rule->cfa.base != m->sp || !knows(frame, m->sp))
        return YES;
    if (frame->values[m->sp] + (uint64_t)(int64_t)rule->cfa.offset == frame->values[m->fp] + 16)
        return YES;
    const struct rule *callee = read_generated(w, frame->unread_pc, !frame->is_unread_exact);
    if (!callee)
        return UNDECIDED;
    return callee->kind == RULE_FRAME_POINTER ||
                   (callee->kind == RULE_TERMS && !(callee->flags & RULE_IS_GUESS))
               ? YES
               : NO;
}

// Follows a rule that may be mistaken. Returns PM_ENDS_UNKNOWN, and leaves the frame as it was, if
// it is.
static int try_rule(struct walk *w, const struct rule *rule) {
    enum finding finding = has_own_stack_pointer(w, rule);
    if (finding != YES)
        return finding == NO ? PM_ENDS_UNKNOWN : AWAITED;
    const struct frame from = w->frame;
    int result = by_rule(w, rule);
    if (result == STEPPED) {
        const struct rule *callers = find(w, w->frame.values[PC], true);
        if (!callers)
            return AWAITED;
        if (callers->kind == RULE_NO_FRAME)
            result = PM_ENDS_UNKNOWN;
    }
    if (result == PM_ENDS_UNKNOWN)
        w->frame = from;
    return result;
}

// Takes the frame to have `padding` bytes and no more, if that leads to a call which could have
// come here.
static int by_small_frame(struct walk *w, unsigned padding) {
    const struct machine *m = &w->guide->machine;
    struct frame *frame = &w->frame;
    uint64_t address = frame->values[m->lr];
    uint64_t slot = frame->values[m->sp] + padding;
    if (!knows(frame, m->sp) || (m->lr ? padding : !load(w, slot, &address)))
        return PM_ENDS_UNKNOWN;
    const struct rule *rule = find(w, address & m->address_mask, true);
    if (!rule)
        return AWAITED;
    if (rule->kind != RULE_TERMS || !(rule->flags & RULE_AFTER_INDIRECT))
        return PM_ENDS_UNKNOWN;
    if (!m->lr) {
        frame->floor = slot + 8;
        set(frame, m->sp, frame->floor);
    }
    w->tried_at = w->tried_at ?: w->depth;
    return return_to(w, address);
}

// Guesses the frame of code that could not be read, as when its process has ended. A leaf may have
// no frame, and CPython's stubs have one word.
static int by_usual_small_frames(struct walk *w) {
    if (!w->tries_small_frames)
        return PM_ENDS_UNKNOWN;
    int result = w->frame.is_exact ? by_small_frame(w, 0) : PM_ENDS_UNKNOWN;
    // A leaf's caller may be such code too, and to take its address for padding would skip it.
    uint64_t top;
    if (result != PM_ENDS_UNKNOWN || (w->frame.is_exact && load(w, w->frame.floor, &top) &&
                                      w->guide->is_code(w->guide->context, top - 1)))
        return result;
    return by_small_frame(w, 8);
}

// Goes to the call that has led to no code. A return there has left none, and nor has code that was
// unmapped while it ran.
static int by_bad_call(struct walk *w) {
    const struct machine *m = &w->guide->machine;
    struct frame *frame = &w->frame;
    uint64_t address = frame->values[m->lr] & m->address_mask;
    uint64_t sp = frame->values[m->sp];
    // The ABI aligns the stack before a call pushes its return address.
    if (!knows(frame, m->sp) || (!m->lr && (sp % 16 != 8 || !load(w, sp, &address))))
        return PM_ENDS_UNKNOWN;
    if (!m->lr) {
        frame->floor = sp + 8;
        set(frame, m->sp, frame->floor);
    }
    return return_to(w, address);
}

static int by_unread_frame_pointer(struct walk *w, bool is_generated) {
    uint64_t pc = w->frame.values[PC];
    bool is_exact = w->frame.is_exact;
    int result = by_frame_pointer(w, false);
    if (is_generated)
        w->frame.unread_pc = pc;
    w->frame.is_unread_exact = is_exact;
    return result;
}

// Crosses code that no table covers. The stack alone often shows that the frame pointer will do,
// and then generated code need not be read.
static int without_table(struct walk *w, const struct rule *rule) {
    const struct frame *frame = &w->frame;
    bool is_generated = rule->kind == RULE_GENERATED;
    if (!frame->beyond && skips_no_caller(w, true) == YES)
        return by_unread_frame_pointer(w, is_generated);
    if (is_generated && !(rule = read_generated(w, frame->values[PC], !frame->is_exact)))
        return AWAITED;
    if (rule->kind == RULE_FRAME_POINTER)
        return by_frame_pointer(w, true);
    int result = rule->kind == RULE_TERMS ? try_rule(w, rule) : PM_ENDS_UNKNOWN;
    if (result != PM_ENDS_UNKNOWN)
        return result;
    if (frame->beyond)
        return frame->beyond;

    // Both ABIs mark the outermost frame with a frame pointer of 0.
    unsigned fp = w->guide->machine.fp;
    bool may_be_outermost =
        !is_generated && !frame->is_exact && knows(frame, fp) && !frame->values[fp];
    enum finding finding =
        may_be_outermost ? is_free_of_returns(w, UINT64_MAX, false) : skips_no_caller(w, false);
    if (finding == UNDECIDED)
        return AWAITED;
    if (finding == YES)
        return may_be_outermost ? PM_ENDS_AT_ENTRY : by_unread_frame_pointer(w, is_generated);
    return rule->kind == RULE_UNKNOWN ? by_usual_small_frames(w) : PM_ENDS_UNKNOWN;
}

int step_by_frame_pointer(struct walk *w) {
    return by_frame_pointer(w, false);
}

int step_without_table(struct walk *w) {
    return without_table(w, &(struct rule){.kind = RULE_GENERATED});
}

static int step(struct walk *w, const struct rule *rule, struct buffer *callers) {
    switch (rule->kind) {
    case RULE_OF_RUNTIME:
        return w->guide->cross(w->guide->context, w, callers);
    case RULE_OUTERMOST:
        return PM_ENDS_AT_ENTRY;
    case RULE_CHANGES_STACKS:
        return PM_ENDS_UNCOPIED;
    case RULE_FRAME_POINTER:
        return by_frame_pointer(w, true);
    case RULE_TERMS:
        return rule->flags & RULE_IS_GUESS ? without_table(w, rule) : by_rule(w, rule);
    case RULE_GENERATED:
    case RULE_UNPROVEN:
        return without_table(w, rule);
    default:
        return PM_ENDS_UNKNOWN;
    }
}

static void add_bound(const struct walk *w, uint64_t address) {
    if (w->guide->bounds)
        buffer_add_u64(w->guide->bounds, w->frame.beyond ? 0 : address);
}

static int walk_once(struct walk *w, struct buffer *callers) {
    if (w->guide->bounds)
        buffer_clear(w->guide->bounds);
    w->frame = (struct frame){.known = (2ull << PC) - 1,
                              .floor = w->state->registers[w->guide->machine.sp],
                              .is_exact = true};
    memcpy(w->frame.values, w->state->registers, sizeof w->state->registers);
    if (w->state->is_chain_only) {
        w->frame.known = 1ull << PC;
        w->frame.beyond = PM_ENDS_FALLBACK;
    }
    for (w->depth = 1; w->depth <= MAX_FRAMES; w->depth++) {
        add_bound(w, w->frame.floor);
        if (w->depth == 1 && w->state->is_bad_jump) {
            if (by_bad_call(w) != STEPPED)
                return PM_ENDS_UNKNOWN;
            continue;
        }
        const struct rule *rule = find(w, w->frame.values[PC], !w->frame.is_exact);
        if (!rule)
            return AWAITED;
        if (rule->kind == RULE_NO_FRAME)
            return PM_ENDS_UNKNOWN;
        if (w->depth > 1) {
            // No call precedes the trampoline that a handler returns to.
            if (w->frame.is_exact || rule->flags & RULE_IS_SIGNAL)
                buffer_add_u64(callers, PM_CONTEXT_USER);
            buffer_add_u64(callers, w->frame.values[PC]);
        }
        int result = step(w, rule, callers);
        if (result == STEPPED)
            continue;
        // The frame may end beyond the copy. Until its rule is followed, the CFA is its callee's.
        if (knows(&w->frame, CFA) && w->frame.values[CFA] > w->frame.floor)
            add_bound(w, w->frame.values[CFA]);
        return result;
    }
    return PM_ENDS_DEEPER;
}

int walk(const struct guide *guide, const struct user_state *state, struct buffer *callers) {
    struct walk w = {.guide = guide, .state = state, .tries_small_frames = true};
    size_t size = callers->size;
    int ending = walk_once(&w, callers);
    // A dead return address can pass for a small frame's. What follows from it has to bear it out.
    bool is_borne_out =
        ending == PM_ENDS_AT_ENTRY || (lacks_bytes(ending) && w.depth > w.tried_at + PROOF_FRAMES);
    if (w.tried_at && !is_borne_out && (ending != AWAITED || guide->is_last_try)) {
        callers->size = size;
        w.tries_small_frames = false;
        ending = walk_once(&w, callers);
    }
    if (ending == AWAITED)
        return guide->is_last_try ? PM_ENDS_FALLBACK : AWAITED;
    return state->is_chain_only && ending != PM_ENDS_AT_ENTRY ? PM_ENDS_FALLBACK : ending;
}
