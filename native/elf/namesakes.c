// Finds the symbols that share an address, and those that share a name once they are demangled.
//
// Demangling every symbol of a large file would take several times as long as reading them. So
// symbols are first filed under a rough key, which is cheap to take from a mangled name. Only those
// with the key of a name that is asked for are demangled, and filed anew under what they then read.
#include <ctype.h>

#include "elf/file.h"

#define FNV_BASIS 2166136261
#define RUST_HASH 17  // h, and 16 digits

struct entry {
    const struct symbol *symbol;
    uint32_t key;
    uint32_t next;  // in its chain, counting from 1
    bool is_stub;
};

static uint32_t hash_on(uint32_t hash, const char *text, size_t size) {
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ (uint8_t)text[i]) * 16777619;
    return hash;
}

// Hashes the identifiers that an Itanium name begins with, up to its template arguments or
// parameters.
static uint32_t hash_identifiers(uint32_t hash, const char *at) {
    bool is_nested = false;
    for (; *at && strchr("ZNKVROL", *at); at++)
        is_nested |= *at == 'N';
    if (at[0] == 'S' && at[1])
        at += 2;  // std::, or one of its classes
    do {
        at += *at == 'L';  // static
        size_t size = 0;
        for (; isdigit((unsigned char)*at) && size < 1 << 20; at++)
            size = 10 * size + (size_t)(*at - '0');
        if (!size || strnlen(at, size) < size)
            break;
        if (size == RUST_HASH && *at == 'h' && strspn(at + 1, "0123456789abcdef") >= RUST_HASH - 1)
            break;
        hash = hash_on(hash, at, size);
        at += size;
    } while (is_nested);
    return hash;
}

// Returns a key that is the same for names that are alike when demangled.
static uint32_t rough_key(const char *name) {
    uint32_t hash = FNV_BASIS;
    if (!strncmp(name, "_R", 2))
        return hash;  // Rust's own mangling refers back within itself
    if (strncmp(name, "_Z", 2))
        return hash_on(hash, name, strcspn(name, "@"));
    // A static function at the top level reads as a C function does, and has the same key.
    return hash_identifiers(hash, name + 2);
}

static uint32_t exact_key(const char *name) {
    char *unversioned = strndup(name, strcspn(name, "@"));
    if (!unversioned)
        abort();
    const char *demangled = pm_demangle(unversioned, PM_BARE);
    // What libiberty cannot read is left to another demangler, which the caller has.
    uint32_t hash = demangled ? hash_on(FNV_BASIS, demangled, strlen(demangled)) : rough_key(name);
    free(unversioned);
    return hash;
}

static void add_entries(struct pm_elf *file, const struct buffer *table) {
    const struct symbol *symbols = (const struct symbol *)table->bytes;
    for (size_t i = 0; i < table->size / sizeof *symbols; i++) {
        struct entry entry = {.symbol = &symbols[i],
                              .key = rough_key(symbols[i].name),
                              .is_stub = table == &file->stubs};
        buffer_add(&file->name_entries, &entry, sizeof entry);
    }
}

// The head of the chain for a key, in the table of rough keys or in that of exact ones.
static uint32_t *chain_of(const struct pm_elf *file, uint32_t key, bool is_exact) {
    size_t size = file->name_entries.size / sizeof(struct entry) + 1;
    return &file->name_chains[is_exact * size + key % size];
}

static void file_entry(struct pm_elf *file, uint32_t number, bool is_exact) {
    struct entry *entry = (struct entry *)file->name_entries.bytes + number - 1;
    uint32_t *chain = chain_of(file, entry->key, is_exact);
    entry->next = *chain;
    *chain = number;
}

// For want of memory it ends the worker, since a namesake that is missed makes a name wrong.
static void index_names(struct pm_elf *file) {
    add_entries(file, &file->symbols);
    add_entries(file, &file->aliases);
    add_entries(file, &file->stubs);
    size_t count = file->name_entries.size / sizeof(struct entry);
    file->name_chains = calloc(2 * (count + 1), sizeof *file->name_chains);
    if (!file->name_chains || file->name_entries.failed)
        abort();
    for (uint32_t number = 1; number <= count; number++)
        file_entry(file, number, false);
}

static void refile(struct pm_elf *file, uint32_t key) {
    struct entry *entries = (struct entry *)file->name_entries.bytes;
    for (uint32_t *link = chain_of(file, key, false), number; (number = *link);) {
        struct entry *entry = &entries[number - 1];
        if (entry->key != key) {
            link = &entry->next;
            continue;
        }
        *link = entry->next;
        entry->key = exact_key(entry->symbol->name);
        file_entry(file, number, true);
    }
}

static void add_found(struct pm_elf *file, const struct symbol *symbol, bool is_stub) {
    struct pm_symbol found = {
        .name = symbol->name,
        .source = symbol->source,
        .start = symbol->start,
        .size = symbol->end - symbol->start,
        .binding = symbol->binding,
        .is_alias = symbol->is_alias,
        .is_stub = is_stub,
    };
    buffer_add(&file->found, &found, sizeof found);
}

static size_t hand_over(struct pm_elf *file, const struct pm_symbol **found) {
    *found = (const struct pm_symbol *)file->found.bytes;
    return file->found.failed ? 0 : file->found.size / sizeof **found;
}

size_t pm_elf_namesakes(struct pm_elf *file, const char *name, const struct pm_symbol **found) {
    if (!file->name_chains)
        index_names(file);
    refile(file, rough_key(name));
    const struct entry *entries = (const struct entry *)file->name_entries.bytes;
    uint32_t key = exact_key(name);
    buffer_clear(&file->found);
    for (uint32_t number = *chain_of(file, key, true); number; number = entries[number - 1].next) {
        const struct entry *entry = &entries[number - 1];
        if (entry->key == key)
            add_found(file, entry->symbol, entry->is_stub);
    }
    return hand_over(file, found);
}

size_t pm_elf_symbols_at(struct pm_elf *file, uint64_t address, const struct pm_symbol **found) {
    const struct symbol *stub = symbol_at(&file->stubs, address);
    const struct symbol *symbol = stub ? stub : symbol_at(&file->symbols, address);
    if (!symbol)
        return 0;
    buffer_clear(&file->found);
    add_found(file, symbol, stub);
    const struct symbol *aliases = (const struct symbol *)file->aliases.bytes;
    size_t count = stub ? 0 : file->aliases.size / sizeof *aliases;
    size_t low = 0;
    size_t high = count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (aliases[middle].start < symbol->start)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < count && aliases[low].start == symbol->start; low++)
        add_found(file, &aliases[low], false);
    return hand_over(file, found);
}
