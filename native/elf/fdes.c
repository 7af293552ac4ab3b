// Lists the ranges of code that the unwind table has entries for. Each is a function, or a part of
// one, and stripping leaves them in place.
#include <dwarf.h>

#include "elf/file.h"

// Reads a pointer of an FDE, without its base. Returns false for a form that no compiler writes.
static bool read_encoded(const uint8_t **at, const uint8_t *end, uint8_t encoding, size_t width,
                         uint64_t *to) {
    uint8_t form = encoding & 7;
    size_t size = 0;
    if (form == DW_EH_PE_absptr)
        size = width;
    else if (form == DW_EH_PE_udata4)
        size = 4;
    else if (form == DW_EH_PE_udata8)
        size = 8;
    if (!size || (size_t)(end - *at) < size)
        return false;
    *to = 0;
    memcpy(to, *at, size);
    if (size == 4 && (encoding & DW_EH_PE_signed))
        *to = (uint64_t)(int32_t)*to;
    *at += size;
    return true;
}

// How a CIE's FDEs state their addresses, or DW_EH_PE_omit if that cannot be read.
static uint8_t fde_encoding(const Dwarf_CIE *cie, size_t width) {
    if (*cie->augmentation != 'z')
        return *cie->augmentation ? DW_EH_PE_omit : DW_EH_PE_absptr;
    const uint8_t *at = cie->augmentation_data;
    const uint8_t *end = at + cie->augmentation_data_size;
    for (const char *letter = cie->augmentation + 1; *letter; letter++) {
        if (!strchr("LPR", *letter))
            continue;
        if (at >= end)
            return DW_EH_PE_omit;
        uint8_t encoding = *at++;
        uint64_t personality;
        if (*letter == 'R')
            return encoding;
        if (*letter == 'P' && !read_encoded(&at, end, encoding, width, &personality))
            return DW_EH_PE_omit;
    }
    return DW_EH_PE_absptr;
}

static void add_fdes(struct pm_elf *file, const char *name) {
    GElf_Shdr section;
    Elf_Data *data = elf_getdata(section_named(file->elf, name, &section), NULL);
    if (!data || !data->d_buf || file->header.e_type == ET_REL)
        return;
    const unsigned char *ident = file->header.e_ident;
    size_t width = pointer_size(file);
    uint8_t encoding = DW_EH_PE_omit;
    Dwarf_CFI_Entry entry, cie;
    Dwarf_Off next;
    Dwarf_Off after_cie;
    Dwarf_Off known_cie = (Dwarf_Off)-1;
    for (Dwarf_Off offset = 0; !dwarf_next_cfi(ident, data, true, offset, &next, &entry);
         offset = next) {
        if (dwarf_cfi_cie_p(&entry))
            continue;
        if (entry.fde.CIE_pointer != known_cie) {
            known_cie = entry.fde.CIE_pointer;
            bool is_cie = known_cie < data->d_size &&
                          !dwarf_next_cfi(ident, data, true, known_cie, &after_cie, &cie) &&
                          dwarf_cfi_cie_p(&cie);
            encoding = is_cie ? fde_encoding(&cie.cie, width) : DW_EH_PE_omit;
        }
        const uint8_t *at = entry.fde.start;
        uint64_t here = section.sh_addr + (uint64_t)(at - (const uint8_t *)data->d_buf);
        uint64_t start;
        uint64_t size;
        if (!read_encoded(&at, entry.fde.end, encoding, width, &start))
            continue;
        if (!read_encoded(&at, entry.fde.end, encoding, width, &size) || !size)
            continue;
        if ((encoding & 0x70) == DW_EH_PE_pcrel)
            start += here;
        struct range range = {.start = start, .end = start + size};
        buffer_add(&file->fdes, &range, sizeof range);
    }
}

const struct buffer *fdes_of(struct pm_elf *file) {
    if (!file->has_sought_fdes) {
        file->has_sought_fdes = true;
        add_fdes(file, ".eh_frame");
        add_fdes(file, BOLT_FRAMES);
        sort_ranges(&file->fdes, sizeof(struct range));
    }
    return &file->fdes;
}

bool pm_elf_function_start(struct pm_elf *file, uint64_t address, uint64_t *start) {
    const struct range *fde = next_holder(fdes_of(file), sizeof *fde, address, NULL);
    if (fde)
        *start = fde->start;
    return fde;
}
