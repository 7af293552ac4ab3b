// Cuts out of a journal block the changes of each short program: one that begins and ends in it.
//
// The tracker follows such a process, but its map is worked out only if a query needs it, from the
// slice. That takes nothing but the slice, so the program must have no thread, child or segment of
// shared memory. Names must not wait for a replay, so of a program that was sampled the entries
// that decide its code stay in the block too.
#include <sys/mman.h>

#include "format/journal.h"
#include "tracker/api.h"

#define MAX_CODE 256  // mappings of a short program

// A pid, as far as the block has been read.
struct process {
    uint32_t program;  // the number, plus one, of its present program if that may prove short
    bool was_forked, was_sampled, has_data_samples;
    struct fate *fork;  // of the PM_FORK of a child, if that is the latest that it has done
    uint32_t child;
};

struct program {
    uint32_t process;  // its number
    uint32_t count;    // of the entries in its slice
    uint64_t first_ns, last_ns;
    bool has_vdso, is_loaded, is_short;
    bool keeps_latest_file;  // its latest mapping of a file bears on code
    struct buffer code;      // an address_range for each executable mapping that it has had
    size_t at;               // where the next entry of its slice goes
};

// What is to become of an entry.
struct fate {
    uint32_t program;  // the number, plus one, of the one whose slice it is in
    bool bears_on_code;
    bool is_of_vfork;  // it is the PM_FORK or the PM_FORKED of a child that shares the space
};

struct pm_slices {
    struct buffer views[PM_SLICE_VIEWS];
    struct intern pids, backings;
    struct buffer processes, programs;
    uint32_t vdso_text;
};

static struct process *process_at(const struct pm_slices *slices, uint32_t number) {
    return (struct process *)slices->processes.bytes + number;
}

static struct program *program_at(const struct pm_slices *slices, uint32_t number) {
    return (struct program *)slices->programs.bytes + number;
}

static size_t program_count(const struct pm_slices *slices) {
    return slices->programs.size / sizeof(struct program);
}

static bool has_failed(const struct pm_slices *slices) {
    bool failed = slices->pids.failed || slices->backings.failed || slices->processes.failed ||
                  slices->programs.failed;
    for (int i = 0; i < PM_SLICE_VIEWS; i++)
        failed |= slices->views[i].failed;
    return failed;
}

// ---- Finding the short programs ----

static uint32_t number_of(struct pm_slices *slices, uint32_t pid) {
    uint32_t count = slices->pids.count, number = intern_fixed(&slices->pids, &pid, sizeof pid);
    if (number == count)
        buffer_add(&slices->processes, &(struct process){0}, sizeof(struct process));
    return number;
}

static bool touches_code(const struct program *program, const struct pm_entry *entry) {
    const struct address_range *code = (const struct address_range *)program->code.bytes;
    struct address_range ranges[2];
    for (size_t i = ranges_changed_by(entry, ranges); i--;)
        for (size_t j = program->code.size / sizeof *code; j--;)
            if (ranges[i].start < code[j].end && code[j].start < ranges[i].end)
                return true;
    return false;
}

// Notes an executable mapping. Returns false if it may be generated code, whose names need changes.
static bool add_code(const struct pm_slices *slices, struct program *program,
                     const struct pm_entry *entry) {
    struct address_range range = {entry->values[PM_START], entry->values[PM_END]};
    buffer_add(&program->code, &range, sizeof range);
    if (program->code.failed || program->code.size > MAX_CODE * sizeof range)
        return false;
    if (entry->values[PM_MMAP_INODE])
        return !(entry->flags & (PM_MMAP_SHARED | PROT_WRITE));
    program->has_vdso |= entry->text == slices->vdso_text;  // which exec maps last
    return entry->text == slices->vdso_text;
}

// Takes an entry of a program into its slice. Returns false if the program cannot be cut out.
static bool take(const struct pm_slices *slices, struct program *program,
                 const struct pm_entry *entry, struct fate *fate) {
    if (entry->time_ns <= program->last_ns || entry->tid != entry->pid)
        return false;
    program->last_ns = entry->time_ns;
    program->count++;
    fate->bears_on_code = touches_code(program, entry);
    switch (entry->kind) {
    case PM_MMAP:
        fate->bears_on_code |= entry->flags & PROT_EXEC;
        if (entry->values[PM_MMAP_INODE])
            program->keeps_latest_file = fate->bears_on_code;
        return !(entry->flags & PROT_EXEC) || add_code(slices, program, entry);
    case PM_IMPLICIT_UNMAP:
        if (!program->is_loaded)  // exec has trimmed that mapping
            fate->bears_on_code = program->keeps_latest_file;
        return true;
    case PM_MOVED:
        return !fate->bears_on_code;
    case PM_EXEC_DONE:
        program->is_loaded = fate->bears_on_code = true;
        return true;
    case PM_UNMAPPED:
    case PM_MAP_FIXED_BEGIN:
    case PM_SYSCALL_BEGIN:
    case PM_EXIT:
        return true;
    default:
        return false;
    }
}

static void begin_program(struct pm_slices *slices, uint32_t number, const struct pm_entry *exec,
                          struct fate *fate) {
    struct process *process = process_at(slices, number);
    if (process->program) {
        struct program *ended = program_at(slices, process->program - 1);
        ended->is_short = ended->has_vdso && exec->time_ns > ended->last_ns;
    }
    struct program program = {
        .process = number, .count = 1, .first_ns = exec->time_ns, .last_ns = exec->time_ns};
    buffer_add(&slices->programs, &program, sizeof program);
    fate->program = process->program = (uint32_t)program_count(slices);
}

// Joins a PM_FORKED to its PM_FORK, if the parent has done nothing between the two.
static void join_vfork(struct process *parent, const struct pm_entry *entry, struct fate *fate) {
    if (entry->kind == PM_FORKED && entry->flags == PM_FORKED_SHARES_MM && parent->fork &&
        parent->child == entry->values[PM_FORKED_PID])
        parent->fork->is_of_vfork = fate->is_of_vfork = true;
    parent->fork = NULL;
}

static void follow(struct pm_slices *slices, const struct pm_entry *entry, struct fate *fate) {
    uint32_t parent = 0;
    if (entry->kind == PM_FORK)
        parent = number_of(slices, (uint32_t)entry->values[PM_PARENT_PID]);
    uint32_t number = number_of(slices, entry->pid);
    if (has_failed(slices))
        return;
    struct process *process = process_at(slices, number);
    if (entry->kind != PM_SEEN)
        join_vfork(process, entry, fate);
    switch (entry->kind) {
    case PM_EXEC:
        begin_program(slices, number, entry, fate);
        return;
    case PM_FORK:
        process_at(slices, parent)->program = process->program = 0;
        process->was_forked |= parent != number;
        process_at(slices, parent)->fork = parent != number ? fate : NULL;
        process_at(slices, parent)->child = entry->pid;
        return;
    case PM_SEEN:
        process->was_sampled = true;
        process->has_data_samples |= entry->values[PM_SEEN_STACK_POINTER] != 0;
        return;
    case PM_COMM:
    case PM_COMMAND:
    case PM_OBSERVED:
        return;
    }
    if (!process->program)
        return;
    struct program *program = program_at(slices, process->program - 1);
    bool is_taken = take(slices, program, entry, fate);
    fate->program = process->program;
    program->is_short = is_taken && entry->kind == PM_EXIT && program->has_vdso;
    if (!is_taken || entry->kind == PM_EXIT)
        process->program = 0;
}

// ---- Cutting them out ----

// A thread's samples are told of only once a second, which may have been before the block.
static bool may_have_samples(const struct pm_slices *slices, const struct program *program) {
    const struct process *process = process_at(slices, program->process);
    return process->was_sampled || !process->was_forked;
}

static void lay_out_slices(struct pm_slices *slices) {
    size_t size = 0;
    for (uint32_t i = 0; i < program_count(slices); i++) {
        struct program *program = program_at(slices, i);
        // Any query of its data samples would need all of its map.
        program->is_short &= !process_at(slices, program->process)->has_data_samples;
        if (!program->is_short)
            continue;
        struct pm_slice slice = {program->first_ns, program->last_ns, program->count};
        buffer_add(&slices->views[PM_SLICES], &slice, sizeof slice);
        program->at = size;
        size += program->count * sizeof(struct pm_entry);
    }
    if (buffer_reserve(&slices->views[PM_SLICED], size))
        slices->views[PM_SLICED].size = size;
}

// In a slice every pid is 0, and an mmap's text is the number of its backing.
static void add_to_slice(struct pm_slices *slices, struct program *program, struct pm_entry entry) {
    uint64_t *values = entry.values;
    struct pm_backing backing = {values[PM_MMAP_INODE], values[PM_MMAP_IDENTITY], entry.text,
                                 entry.flags & PM_MMAP_HUGETLB};
    entry.pid = entry.tid = entry.text = 0;
    if (entry.kind == PM_MMAP) {
        entry.text = intern_fixed(&slices->backings, &backing, sizeof backing);
        if (!(uint32_t)backing.device)
            values[PM_MMAP_OFFSET] = 0;
        values[PM_MMAP_INODE] = values[PM_MMAP_IDENTITY] = 0;
    }
    memcpy(slices->views[PM_SLICED].bytes + program->at, &entry, sizeof entry);
    program->at += sizeof entry;
}

// Returns whether an entry of a short program stays in the block too, and alters it for that.
static bool stays(struct pm_entry *entry, struct fate fate, bool has_samples) {
    if (entry->kind == PM_EXEC)
        entry->flags = has_samples ? PM_EXEC_SHORT | PM_EXEC_SAMPLED : PM_EXEC_SHORT;
    else if (entry->kind != PM_MMAP)
        entry->values[PM_TOTAL_VM] = 0;  // which counts mappings that the tracker is not told of
    return entry->kind == PM_EXEC || entry->kind == PM_EXIT || (has_samples && fate.bears_on_code);
}

static void cut(struct pm_slices *slices, const uint8_t *entries, size_t count,
                const struct fate *fates) {
    for (size_t i = 0; i < count; i++) {
        struct pm_entry entry;
        memcpy(&entry, entries + i * sizeof entry, sizeof entry);
        struct program *program =
            fates[i].program ? program_at(slices, fates[i].program - 1) : NULL;
        if (fates[i].is_of_vfork) {
            if (entry.kind == PM_FORKED)
                continue;
            entry.flags = PM_FORK_SHARES_MM;
        } else if (program && program->is_short) {
            add_to_slice(slices, program, entry);
            if (!stays(&entry, fates[i], may_have_samples(slices, program)))
                continue;
        }
        buffer_add(&slices->views[PM_REST], &entry, sizeof entry);
    }
}

struct pm_slices *pm_slices_new(const uint8_t *entries, size_t count, uint32_t vdso_text) {
    struct pm_slices *slices = calloc(1, sizeof *slices);
    struct fate *fates = calloc(count + 1, sizeof *fates);
    if (slices && fates) {
        slices->vdso_text = vdso_text;
        for (size_t i = 0; i < count; i++) {
            struct pm_entry entry;
            memcpy(&entry, entries + i * sizeof entry, sizeof entry);
            follow(slices, &entry, &fates[i]);
        }
        lay_out_slices(slices);
        if (!has_failed(slices))
            cut(slices, entries, count, fates);
    }
    if (slices && (!fates || has_failed(slices))) {
        pm_slices_free(slices);
        slices = NULL;
    }
    free(fates);
    return slices;
}

void pm_slices_free(struct pm_slices *slices) {
    for (uint32_t i = 0; i < program_count(slices); i++)
        buffer_deinit(&program_at(slices, i)->code);
    for (int i = 0; i < PM_SLICE_VIEWS; i++)
        buffer_deinit(&slices->views[i]);
    intern_deinit(&slices->pids);
    intern_deinit(&slices->backings);
    buffer_deinit(&slices->processes);
    buffer_deinit(&slices->programs);
    free(slices);
}

const void *pm_slices_view(const struct pm_slices *slices, enum pm_slice_view view, size_t *size) {
    const struct buffer *items =
        view == PM_SLICE_BACKINGS ? &slices->backings.keys : &slices->views[view];
    *size = items->size;
    return items->bytes;
}
