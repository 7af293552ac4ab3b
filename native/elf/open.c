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
    find_go_table(file);
    add_go_symbols(file);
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

// libdw finds an unwind table by its section's name. So this opens the file again, with no name
// left but the end of BOLT_FRAMES.
static Elf *unbolted(int fd) {
    Elf *elf = begin(fd);
    GElf_Shdr section;
    const char *name;
    for (Elf_Scn *scn = NULL; (scn = next_section(elf, scn, &section, &name));) {
        size_t kept = strcmp(name, BOLT_FRAMES) ? 0 : strlen(".eh_frame");
        section.sh_name += (uint32_t)(strlen(name) - kept);
        gelf_update_shdr(scn, &section);
    }
    return elf;
}

struct pm_elf *pm_elf_open(int fd, struct pm_debug_files debug) {
    elf_version(EV_CURRENT);
    struct pm_elf *file = calloc(1, sizeof *file);
    if (!file)
        return NULL;
    file->elf = begin(fd);
    file->debug = begin(debug.own_fd);
    file->shared_debug = begin(debug.shared_fd);
    file->splits = begin(debug.splits_fd);
    file->mini_debug = debug.mini_size ? elf_memory(debug.mini, debug.mini_size) : NULL;
    file->unbolted = has_section(file->elf, BOLT_FRAMES) ? unbolted(fd) : NULL;
    if (read_file(file))
        return file;
    pm_elf_free(file);
    return NULL;
}

void pm_elf_free(struct pm_elf *file) {
    if (!file)
        return;
    free_units(file);
    dwarf_cfi_end(file->frames);
    dwarf_cfi_end(file->unbolted_frames);
    dwarf_end(file->frames_dwarf);
    dwarf_end(file->dwarf);
    dwarf_end(file->shared_dwarf);
    elf_end(file->elf);
    elf_end(file->debug);
    elf_end(file->shared_debug);
    elf_end(file->mini_debug);
    elf_end(file->splits);
    elf_end(file->unbolted);
    for (size_t i = 0; i < file->owned.size / sizeof(void *); i++)
        free(((void **)file->owned.bytes)[i]);
    buffer_deinit(&file->owned);
    buffer_deinit(&file->fdes);
    buffer_deinit(&file->segments);
    buffer_deinit(&file->symbols);
    buffer_deinit(&file->stubs);
    buffer_deinit(&file->variables);
    buffer_deinit(&file->aliases);
    buffer_deinit(&file->name_entries);
    free(file->name_chains);
    buffer_deinit(&file->found);
    buffer_deinit(&file->places);
    free(file);
}
