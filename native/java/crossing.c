#include "java/crossing.h"

#include "base/clock.h"
#include "unwind/host.h"

// A request waits at least so long for others, or else this fraction of the JVM's epoch so far.
#define MIN_DELAY_NS (50 * MS)
#define EPOCH_PARTS 200

// Of an interpreted frame, in words below its frame pointer.
enum { SENDER_SLOT = 1, METHOD_SLOT = 3, X86_BYTECODE_SLOT = 8, ARM64_BYTECODE_SLOT = 9 };
enum { ARM64_EXPRESSION_STACK = 20 };  // the register. On x86_64 it is the stack pointer
enum { NEARBY_BYTES = 256 };           // the interpreter calls the JVM by way of a call to itself

static void fall_short(struct crossing *c, uint8_t shortfall) {
    c->shortfall = c->shortfall ?: shortfall;
}

bool java_tell_look(struct java_stage *stage, uint32_t jvm, const struct pm_java_look *look,
                    const uint8_t *descriptions, size_t size) {
    struct pm_description description;
    // The next generation of functions will drop those that the answers refer to.
    if (stage->first_function != stage->functions->younger.first_function)
        java_sites_forget(&stage->sites);
    stage->first_function = stage->functions->younger.first_function;
    java_sites_tell_look(&stage->sites, jvm, look);
    for (uint64_t at = 0, own; at + sizeof own <= size; at += own + -own % sizeof own) {
        memcpy(&own, descriptions + at, sizeof own);
        at += sizeof own;
        if (own > size - at || own > sizeof description)
            return false;
        memcpy(&description, descriptions + at, own);
        description.uid = look->uid;
        if (!functions_describe(stage->functions, &description, own))
            return false;
    }
    return true;
}

// ---- Which JVM, and whether it can be believed ----

static struct jvm *find_jvm(struct crossing *c) {
    struct java_sites *sites = &c->stage->sites;
    const struct pm_code *lowest = &((const struct code_range *)c->map->ranges.bytes)->code;
    struct pm_java_request request = {lowest->start ^ lowest->mapped_ns, c->sample->pid,
                                      PM_JAVA_PROCESS};
    const struct pm_java_site *answer = java_sites_find(sites, request, c->sample->time_ns);
    c->lacks_answer = !answer && !c->is_last_try;
    return answer ? java_sites_jvm(sites, answer->bytecodes) : NULL;
}

static void seek_jvm(struct crossing *c) {
    c->has_sought_jvm = true;
    struct jvm *jvm = find_jvm(c);
    if (!jvm)
        return;
    uint64_t time_ns = c->sample->time_ns;
    bool has_failed = time_ns <= jvm->failed_until_ns, has_ended = jvm->failure == PM_ENDED;
    bool has_stamp = c->state->has_stamp && c->state->stamp == jvm->look.stamp;
    bool is_in_epoch = time_ns <= jvm->look.time_ns;
    c->is_stamped = has_stamp && jvm->look.trusts_stamps;
    if (is_in_epoch || c->is_stamped || (has_ended && has_stamp && jvm->look.trusts_last_stamps)) {
        c->jvm = jvm;
    } else if (has_failed || c->is_last_try) {
        fall_short(c, has_failed ? jvm->failure : PM_MET_LATE);
    } else {  // meanwhile the walk shows what else to ask
        java_sites_ask_for_look(&c->stage->sites, jvm);
        c->lacks_look = true;
        c->jvm = jvm;
        c->lacks_answer = !jvm->look.time_ns;
    }
}

static bool is_in_code_cache(const struct crossing *c, uint64_t address) {
    return c->jvm && c->jvm->look.code_start <= address && address < c->jvm->look.code_end;
}

// Returns NULL if the answer is awaited. One that does not hold for this stack is left unknown.
static const struct pm_java_site *site_at(struct crossing *c, uint64_t address, uint32_t subject) {
    static const struct pm_java_site late = {.step = PM_JAVA_UNKNOWN, .shortfall = PM_MET_LATE};
    static const struct pm_java_site newer = {.step = PM_JAVA_UNKNOWN, .shortfall = PM_REPLACED};
    struct pm_java_request request = {address, c->jvm->number, subject};
    struct java_sites *sites = &c->stage->sites;
    const struct pm_java_site *site = java_sites_recall(sites, request, c->sample->time_ns);
    if (site)
        return site;
    site = java_sites_find(sites, request, c->sample->time_ns);
    if (site)
        return c->is_stamped || site->since_ns <= c->sample->time_ns ? site : &newer;
    c->lacks_answer |= !c->is_last_try;
    return c->is_last_try ? &late : NULL;
}

static const struct pm_java_site *site_of_pc(struct crossing *c, uint64_t pc, bool is_return) {
    return site_at(c, pc, is_return ? PM_JAVA_RETURN : PM_JAVA_INTERRUPTED);
}

static uint64_t word_at(const struct user_state *state, uint64_t at) {
    uint64_t word = 0;
    if (at < state->stack_size && state->stack_size - at >= sizeof word)
        memcpy(&word, state->stack + at, sizeof word);
    return word;
}

void java_ask_ahead(struct crossing *c) {
    if (!c->has_sought_jvm)
        seek_jvm(c);
    if (c->has_asked_ahead || !c->jvm)
        return;
    c->has_asked_ahead = true;
    const struct machine machine = host_machine();
    for (uint64_t at = 0; at < c->state->stack_size; at += 8) {
        uint64_t pc = word_at(c->state, at) & machine.address_mask;
        if (!is_in_code_cache(c, pc) || !code_at(c->map, pc))
            continue;
        const struct pm_java_site *site = site_at(c, pc, PM_JAVA_RETURN);
        // A callee mostly saves the frame pointer just below its return address.
        uint64_t frame = word_at(c->state, at - 8) - c->state->registers[machine.sp];
        uint64_t method = word_at(c->state, frame - 8 * METHOD_SLOT);
        struct pm_java_request guess = {method, c->jvm->number, PM_JAVA_METHOD};
        if (site && site->step == PM_JAVA_INTERPRETED && frame > at && method)
            java_sites_find(&c->stage->sites, guess, 0);
    }
}

const struct rule *java_rule(struct crossing *c, uint64_t pc, bool is_return) {
    static const struct rule generated = {.kind = RULE_GENERATED};
    static const struct rule no_frame = {.kind = RULE_NO_FRAME};
    static const struct rule own = {.kind = RULE_OF_RUNTIME};
    if (!c->has_sought_jvm)
        seek_jvm(c);
    if (!is_in_code_cache(c, pc - is_return))
        return c->lacks_answer ? NULL : &generated;
    const struct pm_java_site *site = site_of_pc(c, pc, is_return);
    if (!site && is_return)
        java_ask_ahead(c);
    return !site ? NULL : site->step == PM_JAVA_NO_FRAME ? &no_frame : &own;
}

// ---- Names ----

// Adds all of some frames, or none.
static void add_frames(struct crossing *c, const struct pm_java_frame *frames, size_t count,
                       struct buffer *callers) {
    size_t size = callers->size;
    if (!count)
        return;
    buffer_add_u64(callers, (uint64_t)PM_CONTEXT_RUNTIME);
    for (size_t i = 0; i < count; i++) {
        uint64_t word = functions_word(c->stage->functions, c->jvm->look.uid, frames[i].key,
                                       (int32_t)frames[i].offset);
        if (!word) {
            callers->size = size;
            fall_short(c, PM_NO_ROOM);
            return;
        }
        buffer_add_u64(callers, word);
    }
    buffer_add_u64(callers, (uint64_t)PM_CONTEXT_CALLERS);
    c->has_frames = true;
}

// Gives the offset of the first of two pointers that is among a method's bytecodes.
static int64_t offset_in(const struct pm_java_site *method, uint64_t first, uint64_t second) {
    if (first - method->bytecodes < method->bytecode_size)
        return (int64_t)(first - method->bytecodes);
    return second - method->bytecodes < method->bytecode_size
               ? (int64_t)(second - method->bytecodes)
               : PM_WITHOUT_LINE;
}

// Returns false if the address is no method's, and so the frame may be none.
static bool add_method(struct crossing *c, const struct pm_java_site *site, uint64_t address,
                       const uint64_t bytecodes[2], struct buffer *callers) {
    const struct pm_java_site *method = site_at(c, address, PM_JAVA_METHOD);
    if (!method)
        return true;
    if (method->count != 1) {
        fall_short(c, method->shortfall ?: PM_HALF_BUILT);
        return method->shortfall != PM_HALF_BUILT;
    }
    // A freed method reads as a live one does. This one ran in the epoch, before it was read.
    if (c->is_stamped || c->sample->time_ns >= c->jvm->calm_ns)
        java_sites_keep_for_epoch(method);
    struct pm_java_frame frame = {frames_at(method)->key, PM_BEFORE_FIRST_LINE};
    if (!(site->flags & PM_JAVA_IS_AT_ENTRY))
        frame.offset = offset_in(method, bytecodes[0], bytecodes[1]);
    add_frames(c, &frame, 1, callers);
    return true;
}

// ---- Steps ----

// Gives a register's value, or 0 if it is none or is not known.
static uint64_t value_of(const struct walk *w, unsigned reg) {
    return reg != PM_NO_REGISTER && knows(&w->frame, reg) ? w->frame.values[reg] : 0;
}

// Goes on to a caller, which must be the JVM's own code. An `sp` or an `fp` of NULL is not known.
static int step_to(struct crossing *c, struct walk *w, uint64_t pc, const uint64_t *sp,
                   const uint64_t *fp) {
    const struct machine *m = &w->guide->machine;
    if (!is_in_code_cache(c, (pc & m->address_mask) - 1) ||
        (sp && *sp < w->frame.floor + !w->frame.is_exact))
        return PM_ENDS_UNKNOWN;
    w->frame.known = 0;
    if (sp)
        set(&w->frame, m->sp, w->frame.floor = *sp);
    if (fp)
        set(&w->frame, m->fp, *fp);
    return return_to(w, pc);
}

static int by_fixed_size(struct crossing *c, struct walk *w, const struct pm_java_site *site) {
    const struct machine *m = &w->guide->machine;
    unsigned base = site->base_register == PM_NO_REGISTER ? m->sp : site->base_register;
    if (!knows(&w->frame, base))
        return PM_ENDS_UNKNOWN;
    uint64_t end = w->frame.values[base] + (uint64_t)site->frame_bytes;
    uint64_t pc = value_of(w, site->return_register), fp = value_of(w, m->fp);
    if (site->return_register == PM_NO_REGISTER && !load(w, end - 8, &pc))
        return ending_at(w, end - 8);
    if (site->other_return_register != PM_NO_REGISTER && !is_in_code_cache(c, pc))
        pc = value_of(w, site->other_return_register);
    if (site->flags & PM_JAVA_HAS_FRAME_POINTER && !load(w, end - 16, &fp))
        return ending_at(w, end - 16);
    uint64_t sp =
        site->sender_register == PM_NO_REGISTER ? end : value_of(w, site->sender_register);
    bool is_sp_lost = site->flags & PM_JAVA_LOSES_SP || sp < w->frame.floor;
    int result = step_to(c, w, pc, is_sp_lost ? NULL : &sp, &fp);
    if (result != STEPPED || !(site->flags & PM_JAVA_NEEDS_COMPILED_CALLER))
        return result;
    const struct pm_java_site *callers = site_of_pc(c, w->frame.values[PC], true);
    return !callers ? AWAITED : callers->step == PM_JAVA_INTERPRETED ? PM_ENDS_UNKNOWN : STEPPED;
}

// Whether an interrupted interpreter's frame pointer is its own. Were it an outer frame's, some
// return address would lie among the values above that frame's fixed part.
static bool is_in_own_frame(const struct crossing *c, const struct walk *w, uint64_t fixed_part) {
    uint64_t at = w->guide->machine.lr ? value_of(w, ARM64_EXPRESSION_STACK) : w->frame.floor;
    if (at < w->frame.floor)
        return false;
    for (uint64_t word; at < fixed_part && load(w, at, &word); at += 8) {
        word &= w->guide->machine.address_mask;
        if (is_in_code_cache(c, word) &&
            word - w->frame.values[PC] + NEARBY_BYTES > 2 * NEARBY_BYTES)
            return false;
    }
    return true;
}

static int by_interpreted_frame(struct crossing *c, struct walk *w, const struct pm_java_site *site,
                                struct buffer *callers) {
    const struct machine *m = &w->guide->machine;
    uint64_t fp = value_of(w, m->fp), outer_fp, pc;
    uint64_t bytecode_slot = fp - 8 * (m->lr ? ARM64_BYTECODE_SLOT : X86_BYTECODE_SLOT);
    if (fp % 8 || fp < w->frame.floor)
        return PM_ENDS_UNKNOWN;
    if (!load(w, fp, &outer_fp) || !load(w, fp + 8, &pc))
        return ending_at(w, fp + 8);
    bool is_sure = site->flags & (PM_JAVA_IS_AT_ENTRY | PM_JAVA_IS_CALLING);
    if (w->frame.is_exact && !is_sure && !is_in_own_frame(c, w, bytecode_slot))
        return PM_ENDS_UNKNOWN;

    uint64_t sp = value_of(w, site->sender_register), method = value_of(w, site->method_register);
    uint64_t bytecodes[2] = {value_of(w, site->bytecode_register), 0};
    load(w, bytecode_slot, &bytecodes[1]);
    if ((!sp && !load(w, fp - 8 * SENDER_SLOT, &sp)) ||
        (!method && !load(w, fp - 8 * METHOD_SLOT, &method)) ||
        !add_method(c, site, method, bytecodes, callers))
        return PM_ENDS_UNKNOWN;
    return step_to(c, w, pc, &sp, &outer_fp);
}

// HotSpot's own frames end with their record, on arm64 too.
static int with_stack_pointer(struct walk *w, int result) {
    if (result == STEPPED && !w->frame.beyond && !knows(&w->frame, w->guide->machine.sp))
        set(&w->frame, w->guide->machine.sp, w->frame.floor);
    return result;
}

// Gives the site of a frame whose return address has been diverted, or NULL if that is awaited.
static const struct pm_java_site *original_site(struct crossing *c, const struct walk *w,
                                                const struct pm_java_site *site) {
    uint64_t pc, sp = value_of(w, w->guide->machine.sp);
    if (!load(w, sp + (uint64_t)site->frame_bytes, &pc) || !is_in_code_cache(c, pc))
        return site;
    return site_of_pc(c, pc, true);
}

static int take_step(struct crossing *c, struct walk *w, const struct pm_java_site *site,
                     struct buffer *callers) {
    switch (site->step) {
    case PM_JAVA_FIXED:
        if (site->method_register != PM_NO_REGISTER &&
            !add_method(c, site, value_of(w, site->method_register), (uint64_t[2]){0}, callers))
            return PM_ENDS_UNKNOWN;
        return by_fixed_size(c, w, site);
    case PM_JAVA_INTERPRETED:
        return by_interpreted_frame(c, w, site, callers);
    case PM_JAVA_LINKED:
        return with_stack_pointer(w, step_by_frame_pointer(w));
    case PM_JAVA_SOUGHT:
        return with_stack_pointer(w, step_without_table(w));
    default:
        return PM_ENDS_UNKNOWN;
    }
}

int java_cross(struct crossing *c, struct walk *w, struct buffer *callers) {
    const struct pm_java_site *site = site_of_pc(c, w->frame.values[PC], !w->frame.is_exact);
    if (site && site->step == PM_JAVA_DEOPTIMISED)
        site = original_site(c, w, site);
    if (!site)
        return AWAITED;
    fall_short(c, site->shortfall);
    size_t size = callers->size;
    int result = w->frame.beyond ?: take_step(c, w, site, callers);
    if (callers->size == size)
        add_frames(c, frames_at(site), site->count, callers);
    return result;
}

void java_name(struct crossing *c, uint64_t pc, bool is_return, struct buffer *callers) {
    const struct rule *rule = java_rule(c, pc, is_return);
    if (!rule || rule->kind != RULE_OF_RUNTIME)
        return;
    const struct pm_java_site *site = site_of_pc(c, pc, is_return);
    fall_short(c, site->shortfall);
    add_frames(c, frames_at(site), site->count, callers);
}

uint64_t java_due_ns(const struct crossing *c) {
    uint64_t time_ns = c->sample->time_ns;
    bool is_calm = c->jvm && c->jvm->calm_ns && c->jvm->calm_ns < time_ns;
    uint64_t delay_ns = is_calm ? (time_ns - c->jvm->calm_ns) / EPOCH_PARTS : 0;
    return time_ns + (delay_ns > MIN_DELAY_NS ? delay_ns : MIN_DELAY_NS);
}

void java_count(const struct crossing *c, int ending) {
    if (c->jvm && c->has_frames)
        functions_note_sample(c->stage->functions, c->jvm->look.uid);
    if (c->sample->is_map_stack || !c->has_sought_jvm)  // the counts are of samples
        return;
    c->stage->counts.stacks += c->has_frames;
    bool is_too_deep = c->has_frames && ending == PM_ENDS_DEEPER;
    c->stage->counts.shortfalls[c->shortfall ?: is_too_deep ? PM_TOO_DEEP : PM_NO_SHORTFALL]++;
}
