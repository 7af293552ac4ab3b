// Opens an ELF file with its debug files, gathers its symbols, and frees it.
#include "elf/file.h"

static bool read_file(struct pm_elf *file) {
    if (!gelf_getehdr(file->elf, &file->header))
        return false;
    bool is_object = file->header.e_type == ET_REL;
    GElf_Phdr segment = {.p_filesz = UINT64_MAX};
    if (is_object)
        buffer_add(&file->segments, &segment, sizeof segment);
    for (int i = 0; !is_object && gelf_getphdr(file->elf, i, &segment); i++)
        if (segment.p_type == PT_LOAD)
            buffer_add(&file->segments, &segment, sizeof segment);
    if (!add_symbol_tables(file, file->elf))
        add_dynamic_symbols(file);
    if (!is_object) {  // or else offsets in another file would mean nothing in this one
        add_symbol_tables(file, file->debug);
        add_symbol_tables(file, file->mini_debug);
    }
    keep_one_for_each_start(&file->symbols, &file->aliases);
    guess_sizes(file, file->has_local_functions || is_object);
    drop_empty_symbols(&file->symbols);
    add_stubs(file);
    index_symbols(&file->stubs);
    return file->segments.size && !file->segments.failed && !file->symbols.failed &&
           !file->aliases.failed;
}

static Elf *begin(int fd) {
    Elf *elf = fd < 0 ? NULL : elf_begin(fd, ELF_C_READ_MMAP, NULL);
    if (elf)
        elf_cntl(elf, ELF_C_FDDONE);
    return elf;
}

struct pm_elf *pm_elf_open(int fd, int debug_fd, int shared_debug_fd, char *mini_debug,
                           size_t mini_size) {
    elf_version(EV_CURRENT);
    struct pm_elf *file = calloc(1, sizeof *file);
    if (!file)
        return NULL;
    file->elf = begin(fd);
    file->debug = begin(debug_fd);
    file->shared_debug = begin(shared_debug_fd);
    file->mini_debug = mini_size ? elf_memory(mini_debug, mini_size) : NULL;
    if (read_file(file))
        return file;
    pm_elf_free(file);
    return NULL;
}

void pm_elf_free(struct pm_elf *file) {
    if (!file)
        return;
    dwarf_cfi_end(file->frames);
    dwarf_end(file->frames_dwarf);
    dwarf_end(file->dwarf);
    dwarf_end(file->shared_dwarf);
    elf_end(file->elf);
    elf_end(file->debug);
    elf_end(file->shared_debug);
    elf_end(file->mini_debug);
    buffer_deinit(&file->segments);
    buffer_deinit(&file->symbols);
    buffer_deinit(&file->stubs);
    buffer_deinit(&file->variables);
    buffer_deinit(&file->aliases);
    buffer_deinit(&file->name_entries);
    free(file->name_chains);
    buffer_deinit(&file->found);
    free_units(file);
    buffer_deinit(&file->places);
    free(file);
}
