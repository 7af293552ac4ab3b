// Functions, source lines and inlined calls from Go's own table.
#include "go/go_table.h"

#define DEEPEST 256

void add_go_symbols(struct pm_elf *file) {
    const struct go_table *table = &file->go;
    struct buffer unnamed = {0};
    uint64_t reach = 0;
    for (uint64_t n = 0; n < go_field(table, GO_FUNCTION_COUNT); n++) {
        struct go_function function = go_function_number(table, n);
        if (function.start < reach || function.end <= function.start)
            continue;
        reach = function.end;
        const char *name = go_text(table, GO_NAMES, go_attribute(table, function, GO_NAME));
        if (!name || !*name || symbol_at(&file->symbols, function.start))
            continue;
        struct symbol symbol = {.start = function.start,
                                .end = go_code_end(table, function),
                                .name = name,
                                .binding = STB_GLOBAL,
                                .is_function = true};
        buffer_add(&unnamed, &symbol, sizeof symbol);
    }
    if (unnamed.size) {
        buffer_add(&file->symbols, unnamed.bytes, unnamed.size);
        index_symbols(&file->symbols);
    }
    buffer_deinit(&unnamed);
}

static struct pm_place place_of(const struct go_table *table, struct go_function function,
                                uint64_t address) {
    int32_t number =
        go_value_at(table, function, go_attribute(table, function, GO_PCFILE), address);
    int32_t line = go_value_at(table, function, go_attribute(table, function, GO_PCLN), address);
    if (number < 0 || line < 0)
        return (struct pm_place){0};
    uint64_t index = go_attribute(table, function, GO_UNIT) + (uint64_t)number;
    uint64_t offset = go_number(table, go_field(table, GO_UNITS) + 4 * index, 4);
    return (struct pm_place){.file = go_text(table, GO_FILES, offset), .line = (uint32_t)line};
}

bool add_go_places(struct pm_elf *file, uint64_t address) {
    struct go_function function;
    if (!go_function_at(&file->go, address, &function))
        return false;
    for (int depth = 0; depth < DEEPEST; depth++) {
        struct pm_place place = place_of(&file->go, function, address);
        struct go_call call = {0};
        bool is_inlined = go_call_at(file, function, address, &call);
        if (!place.file || (is_inlined && !call.name))
            break;
        place.function = call.name;
        buffer_add(&file->places, &place, sizeof place);
        if (!is_inlined)
            return true;
        address = call.address;
    }
    buffer_clear(&file->places);
    return false;
}
