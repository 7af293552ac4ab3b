// Unwinds what tests/programs/snapshots.c took from an arm64 program, and prints a line for each
// stack: its ending, and the names, leaf first. Usage: walk_test STACKS [START END OFFSET PATH] ...
// PATH is empty for generated code.
#include <assert.h>
#include <fcntl.h>
#include <stdio.h>

#include "elf/api.h"
#include "unwind/walk.h"

static struct file {
    uint64_t start, end, offset;
    struct pm_elf *elf;
} files[32];

static const struct file *file_at(uint64_t address) {
    for (const struct file *file = files; file->end; file++)
        if (file->start <= address && address < file->end)
            return file;
    return NULL;
}

static const struct rule *find(void *context, uint64_t pc, bool is_return) {
    static struct rule rules[8192];
    struct rule *rule = &rules[++*(size_t *)context % 8192];
    const struct file *file = file_at(pc - is_return);
    *rule = (struct rule){.kind = file ? RULE_GENERATED : RULE_NO_FRAME};
    uint64_t site = file ? site_of(pc - is_return - file->start + file->offset, is_return) : 0;
    if (file && file->elf)
        pm_elf_rules(file->elf, &site, 1, (uint8_t *)rule);
    return rule;
}

static bool is_code(void *context, uint64_t address) {
    (void)context;
    return file_at(address);
}

static void print_name(uint64_t address) {
    const struct file *file = file_at(address);
    const struct pm_symbol *symbol;
    bool is_named = file && file->elf &&
                    pm_elf_address(file->elf, address - file->start + file->offset, &address) &&
                    pm_elf_symbols_at(file->elf, address, &symbol);
    if (is_named)
        printf(" %s%s", symbol->name, symbol->is_stub ? "@plt" : "");
    else
        printf(file && !file->elf ? " JIT" : " ?");
}

int main(int argc, char **argv) {
    for (int i = 0; 5 + 4 * i < argc; i++) {
        char **words = argv + 2 + 4 * i;
        files[i] = (struct file){
            strtoull(words[0], NULL, 16), strtoull(words[1], NULL, 16),
            strtoull(words[2], NULL, 16),
            pm_elf_open(open(words[3], O_RDONLY), (struct pm_debug_files){-1, -1, -1, NULL, 0})};
    }
    FILE *stacks = fopen(argv[1], "rb");
    static uint8_t stack[1 << 17];
    size_t found = 0;
    struct guide guide = {
        .find = find,
        .is_code = is_code,
        .context = &found,
        .machine = {ARM64_SP, ARM64_FP, ARM64_LR, (1ull << 48) - 1},
    };
    struct user_state state = {.stack = stack};
    struct buffer callers = {0};
    while (fread(state.registers, sizeof state.registers, 1, stacks) &&
           fread(&state.stack_size, 8, 1, stacks)) {
        assert(state.stack_size <= sizeof stack && fread(stack, state.stack_size, 1, stacks));
        buffer_clear(&callers);
        printf("%s", walk(&guide, &state, &callers) == PM_ENDS_AT_ENTRY ? "complete" : "truncated");
        printf(" %s", state.registers[ARM64_LR] >> 48 ? "signed" : "plain");
        print_name(state.registers[PC]);
        const uint64_t *words = (const uint64_t *)callers.bytes;
        for (size_t i = 0; i < callers.size / 8; i++)
            if (!(words[i] >> 63))
                print_name(words[i] - !(i && words[i - 1] >> 63));
        puts("");
    }
    buffer_deinit(&callers);
    return fclose(stacks);
}
