// Names the function that a DWARF entry describes.
//
// gcc gives no mangled name to a C++ function that is local to its file, as every lambda is. Its
// plain name, such as `operator()`, says little without its scopes.
#include <dwarf.h>
#include <search.h>
#include <stdio.h>

#include "dwarf/units.h"

#define MOST_LINKS 16
#define DEEPEST 32
#define MOST_DETOURS 3

struct known_name {
    const void *declaration;
    const char *text;
};

static const char *mangled_name_of(Dwarf_Die *function) {
    const char *name = text_of(function, DW_AT_linkage_name);
    return name ? name : text_of(function, DW_AT_MIPS_linkage_name);  // before DWARF 4
}

const char *name_of(Dwarf_Die *function) {
    const char *mangled = mangled_name_of(function);
    return mangled ? mangled : text_of(function, DW_AT_name);
}

static Dwarf_Die declaration_of(Dwarf_Die die) {
    Dwarf_Attribute link;
    for (int count = 0; count < MOST_LINKS; count++) {
        Dwarf_Die next;
        bool has_link = dwarf_attr(&die, DW_AT_abstract_origin, &link) ||
                        dwarf_attr(&die, DW_AT_specification, &link);
        if (!has_link || !dwarf_formref_die(&link, &next))
            break;
        die = next;
    }
    return die;
}

// The child of an entry that is the sought one, or holds it.
static bool child_towards(Dwarf_Die *parent, const Dwarf_Die *sought, Dwarf_Die *child) {
    if (dwarf_child(parent, child))
        return false;
    for (Dwarf_Die next; !dwarf_siblingof(child, &next) && next.addr <= sought->addr;)
        *child = next;
    return true;
}

static void write_scopes(FILE *to, Dwarf_Die declaration, int detours);

static void write_scope(FILE *to, Dwarf_Die *scope, int detours) {
    int tag = dwarf_tag(scope);
    const char *name = text_of(scope, DW_AT_name);
    Dwarf_Die declaration = declaration_of(*scope);
    int line = 0;
    if (tag == DW_TAG_lexical_block)
        return;
    if (declaration.addr != scope->addr && detours < MOST_DETOURS)
        write_scopes(to, declaration, detours + 1);  // it is defined outside its own scopes
    if (name)
        fprintf(to, "%s::", name);
    else if (tag == DW_TAG_namespace)
        fputs("(anonymous namespace)::", to);
    else if (!dwarf_decl_line(scope, &line))
        fprintf(to, "{unnamed type at line %d}::", line);
    else
        fputs("{unnamed type}::", to);
}

static void write_scopes(FILE *to, Dwarf_Die declaration, int detours) {
    Dwarf_Die scope, child;
    if (!dwarf_diecu(&declaration, &scope, NULL, NULL))
        return;
    for (int depth = 0; depth < DEEPEST && child_towards(&scope, &declaration, &child); depth++) {
        if (child.addr >= declaration.addr)
            return;
        write_scope(to, &child, detours);
        scope = child;
    }
}

static bool is_cxx(Dwarf_Die *die) {
    Dwarf_Die unit;
    int language = dwarf_diecu(die, &unit, NULL, NULL) ? dwarf_srclang(&unit) : -1;
    return language == DW_LANG_C_plus_plus || language == DW_LANG_C_plus_plus_11 ||
           language == DW_LANG_C_plus_plus_14;
}

static int compare_names(const void *left, const void *right) {
    const void *a = ((const struct known_name *)left)->declaration;
    const void *b = ((const struct known_name *)right)->declaration;
    return (a > b) - (a < b);
}

const char *qualified_name_of(struct pm_elf *file, Dwarf_Die *function) {
    Dwarf_Die declaration = declaration_of(*function);
    const char *name = name_of(function);
    if (!name || mangled_name_of(function) || !is_cxx(&declaration))
        return name;
    struct known_name sought = {declaration.addr, NULL};
    struct known_name **known = tfind(&sought, &file->qualified_names, compare_names);
    if (known)
        return (*known)->text;
    char *text;
    size_t size;
    FILE *to = open_memstream(&text, &size);
    struct known_name *kept = malloc(sizeof *kept);
    if (!to || !kept)
        abort();
    write_scopes(to, declaration, 0);
    fputs(name, to);
    fclose(to);
    *kept = (struct known_name){declaration.addr, own(file, text)};
    tsearch(kept, &file->qualified_names, compare_names);
    return text;
}
