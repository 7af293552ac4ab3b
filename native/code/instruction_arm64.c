// Decodes the few classes of A64 instruction that bear on a frame. The masks are the Arm ARM's.
#include <string.h>

#include "code/instruction.h"

static uint32_t field(uint32_t word, unsigned lowest, unsigned width) {
    return word >> lowest & ((1u << width) - 1);
}

static int64_t signed_field(uint32_t word, unsigned lowest, unsigned width) {
    int64_t value = field(word, lowest, width);
    int64_t sign = 1ll << (width - 1);
    return (value ^ sign) - sign;
}

// Names a register, in an operand where 31 is the zero register.
static enum frame_register general(uint32_t number) {
    if (number == 29)
        return FRAME_POINTER;
    return number == 30 ? LINK_REGISTER : OTHER_REGISTER;
}

static enum frame_register general_or_sp(uint32_t number) {
    return number == 31 ? STACK_POINTER : general(number);
}

static void read_flow(uint32_t word, struct instruction *to) {
    if (word >> 16 == 0 || (word & 0xff800000) == 0xd4000000) {  // udf; svc, brk and hlt
        to->flow = (word & 0xffe0001f) == 0xd4000001 ? FLOW_GOES_ON : FLOW_STOPS;
    } else if ((word & 0x7c000000) == 0x14000000) {  // b, bl
        to->flow = word >> 31 ? FLOW_CALLS : FLOW_JUMPS;
        to->distance = 4 * signed_field(word, 0, 26);
    } else if ((word & 0xff000000) == 0x54000000 ||
               (word & 0x7e000000) == 0x34000000) {  // b.cond, cbz
        to->flow = FLOW_BRANCHES;
        to->distance = 4 * signed_field(word, 5, 19);
    } else if ((word & 0x7e000000) == 0x36000000) {  // tbz
        to->flow = FLOW_BRANCHES;
        to->distance = 4 * signed_field(word, 5, 14);
    } else if (word == 0xd65f03c0 || (word | 0x400) == 0xd65f0fff) {  // ret, retaa, retab
        to->flow = FLOW_RETURNS;
    } else if ((word & 0xfe000000) == 0xd6000000) {  // br, blr, and their authenticating forms
        to->flow = field(word, 21, 2) == 1 ? FLOW_CALLS : FLOW_JUMPS_INDIRECTLY;
    }
}

enum indexing { POST_INDEXED = 1, PRE_INDEXED = 3 };  // any other leaves the base as it is

struct transfer {
    uint32_t registers[2];
    unsigned count, indexing;
    bool is_load, is_of_words;  // the second: of whole general registers
    int64_t offset;
};

static void add_transfer(uint32_t word, struct transfer transfer, struct instruction *to) {
    enum frame_register base = general_or_sp(field(word, 5, 5));
    int64_t offset = transfer.indexing == POST_INDEXED ? 0 : transfer.offset;
    for (unsigned i = 0; i < transfer.count && transfer.is_of_words; i++)
        add_effect(to, transfer.is_load ? LOADS : STORES, general(transfer.registers[i]), base,
                   offset + 8 * i);
    if (transfer.indexing == POST_INDEXED || transfer.indexing == PRE_INDEXED)
        add_effect(to, ASSIGNS, base, base, transfer.offset);
}

static void read_effects(uint32_t word, struct instruction *to) {
    uint32_t target = field(word, 0, 5);
    uint32_t size = field(word, 30, 2);
    bool is_vector = field(word, 26, 1);
    bool is_load = field(word, 22, 1);
    bool is_word = !is_vector && size == 3;
    if ((word & 0xbf800000) == 0x91000000) {  // add, sub (immediate)
        int64_t amount = (int64_t)field(word, 10, 12) << (field(word, 22, 1) ? 12 : 0);
        add_effect(to, ASSIGNS, general_or_sp(target), general_or_sp(field(word, 5, 5)),
                   field(word, 30, 1) ? -amount : amount);
    } else if ((word & 0x3a000000) == 0x28000000) {  // ldp, stp
        int64_t offset = signed_field(word, 15, 7) * (4 << (is_vector ? size : size / 2));
        struct transfer pair = {{target, field(word, 10, 5)}, 2,     field(word, 23, 2), is_load,
                                !is_vector && size == 2,      offset};
        add_transfer(word, pair, to);
    } else if ((word & 0x3b200000) == 0x38000000) {  // ldr, str (9-bit immediate)
        add_transfer(
            word,
            (struct transfer){
                {target}, 1, field(word, 10, 2), is_load, is_word, signed_field(word, 12, 9)},
            to);
    } else if ((word & 0x3b000000) == 0x39000000) {  // ldr, str (unsigned offset)
        add_transfer(
            word, (struct transfer){{target}, 1, 0, is_load, is_word, 8 * field(word, 10, 12)}, to);
    } else if ((word & 0x3fe00000) == 0x0b200000 ||
               ((word & 0x1f800000) == 0x12000000 && field(word, 29, 2) != 3)) {
        // add, sub (extended register); and, orr, eor (immediate)
        add_clobber(to, general_or_sp(target));
    } else if ((word & 0x1c000000) == 0x10000000 ||
               (word & 0x0e000000) == 0x0a000000) {  // other data processing
        add_clobber(to, general(target));
    }
}

struct instruction decode_arm64(const uint8_t *bytes, size_t size) {
    uint32_t word;
    if (size < sizeof word)
        return (struct instruction){.flow = FLOW_STOPS};
    memcpy(&word, bytes, sizeof word);
    struct instruction instruction = {.flow = FLOW_GOES_ON, .size = sizeof word};
    read_flow(word, &instruction);
    if (instruction.flow == FLOW_GOES_ON)
        read_effects(word, &instruction);
    return instruction;
}
