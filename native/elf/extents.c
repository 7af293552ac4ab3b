// Decides where a symbol that states no size ends.
//
// Such a symbol is hand-written code or a label. Running it up to the next symbol would lend its
// name to any stripped function in between, as one from a stripped static library. So it also ends
// wherever the unwind table, or a call from other code, shows that another function begins.
#include "elf/file.h"

#define FARTHEST_CALLER (1 << 16)
#define MAX_ROUNDS 16
#define LONGEST_NOP 4

struct guess {
    struct symbol *symbol;
    uint64_t limit;      // the next symbol, or the end of the section
    uint64_t fde_start;  // of the FDE that holds its start
    bool has_fde;
};

struct guesses {
    struct guess *all;
    size_t count;
};

static void apply_fde(struct guesses guesses, uint64_t start, uint64_t end) {
    size_t low = 0;
    size_t high = guesses.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (guesses.all[middle].symbol->start < start)
            low = middle + 1;
        else
            high = middle;
    }
    if (low && guesses.all[low - 1].symbol->end > start)
        guesses.all[low - 1].symbol->end = start;
    for (; low < guesses.count && guesses.all[low].symbol->start < end; low++) {
        struct guess *guess = &guesses.all[low];
        if (guess->has_fde)
            break;  // only a damaged table's FDEs overlap
        guess->has_fde = true;
        guess->fde_start = start;
        if (guess->symbol->end > end)
            guess->symbol->end = end;
    }
}

static void apply_unwind_table(struct pm_elf *file, struct guesses guesses) {
    const struct buffer *table = fdes_of(file);
    const struct range *fdes = (const struct range *)table->bytes;
    for (size_t i = 0; i < table->size / sizeof *fdes; i++)
        apply_fde(guesses, fdes[i].start, fdes[i].end);
}

// Where a call, a long jump or a lea at this place leads, or 0. On x86 it may be the middle of some
// other instruction, but four such bytes seldom lead anywhere near.
static uint64_t target_of(const struct pm_elf *file, const uint8_t *code, uint64_t room,
                          uint64_t address) {
    int32_t word;
    if (is_arm64(file)) {
        if (room < 4 || address % 4)
            return 0;
        memcpy(&word, code, 4);
        bool is_branch = (word & 0x7c000000) == 0x14000000;  // b or bl
        return is_branch ? address + (uint64_t)((int32_t)((uint32_t)word << 6) >> 4) : 0;
    }
    bool is_lea =
        room >= 7 && (code[0] & 0xfb) == 0x48 && code[1] == 0x8d && (code[2] & 0xc7) == 0x05;
    size_t size = is_lea ? 7 : 5;
    if (room < size || !(is_lea || code[0] == 0xe8 || code[0] == 0xe9))
        return 0;
    memcpy(&word, code + size - 4, 4);
    return address + size + (uint64_t)word;
}

static void end_at(struct symbol *symbol, uint64_t address) {
    if (symbol->start < address && address < symbol->end)
        symbol->end = address;
}

static void end_at_targets(const struct pm_elf *file, struct symbol *symbol, uint64_t from,
                           uint64_t to) {
    uint64_t size = to - from;
    const uint8_t *code = bytes_from(file, from, &size);
    for (uint64_t at = 0; at < size; at++)
        end_at(symbol, target_of(file, code + at, size - at, from + at));
}

// A short jump is known only where it is a function's last instruction.
static void end_at_tail_call(const struct pm_elf *file, struct symbol *symbol,
                             const struct symbol *caller) {
    uint64_t size = 2;
    const uint8_t *code = bytes_from(file, caller->end - 2, &size);
    if (!is_arm64(file) && size == 2 && code[0] == 0xeb)
        end_at(symbol, caller->end + (uint64_t)(int8_t)code[1]);
}

// Ends a symbol at the target of any call, in code with no unwind table. A stripped function is
// called by its own object's functions, which follow it. The search stops at the next guess, so no
// byte is searched for two of them.
static void apply_calls(const struct pm_elf *file, struct symbol *symbol,
                        const struct symbol *stop) {
    int machine = file->header.e_machine;
    if (machine != EM_X86_64 && machine != EM_386 && machine != EM_AARCH64)
        return;
    uint64_t from = symbol->end;
    uint64_t to = from;
    for (const struct symbol *caller = symbol + 1; caller < stop; caller++) {
        if (caller->start >= symbol->section_end || caller->start - from > FARTHEST_CALLER)
            break;
        end_at_tail_call(file, symbol, caller);
        if (caller->end > to)
            to = caller->end;
    }
    // What has been cut off is such code too.
    for (int round = 0; round < MAX_ROUNDS && from < to; round++) {
        end_at_targets(file, symbol, from,
                       to - from > FARTHEST_CALLER ? from + FARTHEST_CALLER : to);
        to = from;
        from = symbol->end;
    }
}

static bool marks_a_section(const struct symbol *symbol) {
    return !symbol->is_function &&
           (!strncmp(symbol->name, "__start_", 8) || !strncmp(symbol->name, "__stop_", 7));
}

static bool is_believed(const struct guess *guess, bool is_whole, uint64_t named_until) {
    const struct symbol *symbol = guess->symbol;
    bool begins_fde = guess->has_fde && guess->fde_start == symbol->start;
    if (!is_whole)
        return symbol->is_function && begins_fde;
    // A signal trampoline's FDE begins with a nop before it.
    bool is_within_fde = guess->has_fde && symbol->start - guess->fde_start > LONGEST_NOP;
    bool is_in_stripped_function = is_within_fde && named_until <= guess->fde_start;
    return symbol->is_function || !(is_in_stripped_function || marks_a_section(symbol));
}

void guess_sizes(struct pm_elf *file, bool is_whole) {
    struct symbol *symbols = (struct symbol *)file->symbols.bytes;
    size_t count = pm_elf_symbol_count(file);
    struct buffer list = {0};
    uint64_t reach = 0;
    for (size_t i = 0; i < count; i++) {
        struct symbol *symbol = &symbols[i];
        if (symbol->end == symbol->start && symbol->start >= reach &&
            symbol->start < symbol->section_end) {
            bool is_followed = i + 1 < count && symbol[1].start < symbol->section_end;
            struct guess guess = {.symbol = symbol,
                                  .limit = is_followed ? symbol[1].start : symbol->section_end};
            buffer_add(&list, &guess, sizeof guess);
        }
        if (symbol->end > reach)
            reach = symbol->end;
    }
    struct guesses guesses = {(struct guess *)list.bytes, list.size / sizeof(struct guess)};
    for (size_t i = 0; i < guesses.count; i++)
        guesses.all[i].symbol->end = guesses.all[i].limit;
    if (guesses.count)
        apply_unwind_table(file, guesses);
    for (size_t i = 0; i < guesses.count; i++) {
        struct symbol *symbol = guesses.all[i].symbol;
        const struct symbol *stop =
            i + 1 < guesses.count ? guesses.all[i + 1].symbol : symbols + count;
        uint64_t named_until =
            symbol > symbols && symbol[-1].end > symbol[-1].start ? symbol[-1].end : 0;
        if (!is_believed(&guesses.all[i], is_whole, named_until))
            symbol->end = symbol->start;
        else if (!guesses.all[i].has_fde)
            apply_calls(file, symbol, stop);
    }
    buffer_deinit(&list);
}
