// Unpacks compressed debug sections. libelf knows zlib, but zstd only from 0.189 on.
#include <zstd.h>

#include "dwarf/units.h"

#ifndef ELFCOMPRESS_ZSTD
#define ELFCOMPRESS_ZSTD 2
#endif

// Leaves the section as if it had never been packed.
static void unpack_zstd(struct pm_elf *file, Elf_Scn *scn) {
    GElf_Shdr section;
    GElf_Chdr header;
    if (!gelf_getshdr(scn, &section) || !gelf_getchdr(scn, &header) ||
        header.ch_type != ELFCOMPRESS_ZSTD)
        return;
    Elf_Data *data = elf_getdata(scn, NULL);
    size_t skipped = pointer_size(file) == 8 ? sizeof(Elf64_Chdr) : sizeof(Elf32_Chdr);
    void *bytes = malloc(header.ch_size);
    if (!bytes || ZSTD_decompress(bytes, header.ch_size, (const uint8_t *)data->d_buf + skipped,
                                  data->d_size - skipped) != header.ch_size) {
        free(bytes);
        return;
    }
    data->d_buf = own(file, bytes);
    data->d_size = section.sh_size = header.ch_size;
    data->d_type = ELF_T_BYTE;
    section.sh_flags &= ~(uint64_t)SHF_COMPRESSED;
    gelf_update_shdr(scn, &section);
}

Dwarf *begin_dwarf(struct pm_elf *file, Elf *elf) {
    GElf_Shdr section;
    const char *name;
    for (Elf_Scn *scn = NULL; (scn = next_section(elf, scn, &section, &name));)
        if (!strncmp(name, ".debug_", 7) && strncmp(name, ".debug_loc", 10))
            unpack_zstd(file, scn);
    return elf ? dwarf_begin_elf(elf, DWARF_C_READ, NULL) : NULL;
}

struct span unpacked(struct pm_elf *file, Elf_Scn *scn) {
    GElf_Shdr section;
    if (!gelf_getshdr(scn, &section))
        return (struct span){0};
    unpack_zstd(file, scn);
    // Each of these fails harmlessly on a section that is not packed its way.
    if (elf_compress(scn, 0, 0) < 0)
        elf_compress_gnu(scn, 0, 0);
    Elf_Data *data = elf_getdata(scn, NULL);
    if (!data || !data->d_buf || data->d_type == ELF_T_CHDR)
        return (struct span){0};
    return (struct span){data->d_buf, (const uint8_t *)data->d_buf + data->d_size};
}

Elf_Scn *debug_section(Elf *elf, const char *sought, Elf_Scn *scn) {
    GElf_Shdr section;
    const char *name;
    while ((scn = next_section(elf, scn, &section, &name))) {
        bool is_gnu_packed = !strncmp(name, ".z", 2) && !strcmp(name + 2, sought + 1);
        if (section.sh_type != SHT_NOBITS && (is_gnu_packed || !strcmp(name, sought)))
            break;
    }
    return scn;
}
