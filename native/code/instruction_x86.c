// Reduces what Zydis decodes to a struct instruction.
#if __has_include(<Zydis/Zydis.h>)
#include <Zydis/Zydis.h>
#endif

#include "code/instruction.h"

#ifndef ZYDIS_MAX_OPERAND_COUNT_VISIBLE  // which came with version 4

// Some distributions have none. Then no code can be read, and no frame is proved by it.
struct instruction decode_x86(const uint8_t *bytes, size_t size) {
    (void)bytes, (void)size;
    return (struct instruction){.flow = FLOW_STOPS};
}

#else

static enum frame_register frame_register(ZydisRegister reg) {
    if (reg == ZYDIS_REGISTER_RSP)
        return STACK_POINTER;
    return reg == ZYDIS_REGISTER_RBP ? FRAME_POINTER : OTHER_REGISTER;
}

static enum frame_register register_in(const ZydisDecodedOperand *operand) {
    return operand->type == ZYDIS_OPERAND_TYPE_REGISTER ? frame_register(operand->reg.value)
                                                        : OTHER_REGISTER;
}

static enum frame_register base_of(const ZydisDecodedOperand *memory) {
    return memory->mem.index == ZYDIS_REGISTER_NONE ? frame_register(memory->mem.base)
                                                    : OTHER_REGISTER;
}

static enum flow flow_of(const ZydisDecodedInstruction *decoded, const ZydisDecodedOperand *first) {
    switch (decoded->mnemonic) {
    case ZYDIS_MNEMONIC_CALL:
        return FLOW_CALLS;
    case ZYDIS_MNEMONIC_RET:
        return FLOW_RETURNS;
    case ZYDIS_MNEMONIC_JMP:
        return first->type == ZYDIS_OPERAND_TYPE_IMMEDIATE ? FLOW_JUMPS : FLOW_JUMPS_INDIRECTLY;
    case ZYDIS_MNEMONIC_INT3:
    case ZYDIS_MNEMONIC_UD2:
    case ZYDIS_MNEMONIC_HLT:
        return FLOW_STOPS;
    default:
        break;
    }
    if (decoded->attributes & ZYDIS_ATTRIB_IS_PRIVILEGED)
        return FLOW_STOPS;
    bool has_target = decoded->operand_count_visible && first->type == ZYDIS_OPERAND_TYPE_IMMEDIATE;
    return decoded->meta.category == ZYDIS_CATEGORY_COND_BR && has_target ? FLOW_BRANCHES
                                                                          : FLOW_GOES_ON;
}

static void add_push(struct instruction *to, enum frame_register reg) {
    add_effect(to, STORES, reg, STACK_POINTER, -8);
    add_effect(to, ASSIGNS, STACK_POINTER, STACK_POINTER, -8);
}

static void add_pop(struct instruction *to, enum frame_register reg) {
    add_effect(to, LOADS, reg, STACK_POINTER, 0);
    add_effect(to, ASSIGNS, STACK_POINTER, STACK_POINTER, 8);
}

// Returns false unless it is one of the forms that build and tear down frames.
static bool add_usual_effects(struct instruction *to, ZydisMnemonic mnemonic,
                              const ZydisDecodedOperand *operands) {
    const ZydisDecodedOperand *target = &operands[0], *source = &operands[1];
    enum frame_register reg = register_in(target);
    switch (mnemonic) {
    case ZYDIS_MNEMONIC_PUSH:
    case ZYDIS_MNEMONIC_PUSHFQ:
        add_push(to, mnemonic == ZYDIS_MNEMONIC_PUSH ? reg : OTHER_REGISTER);
        return true;
    case ZYDIS_MNEMONIC_POP:
    case ZYDIS_MNEMONIC_POPFQ:
        add_pop(to, mnemonic == ZYDIS_MNEMONIC_POP ? reg : OTHER_REGISTER);
        return true;
    case ZYDIS_MNEMONIC_LEAVE:
        add_effect(to, ASSIGNS, STACK_POINTER, FRAME_POINTER, 0);
        add_pop(to, FRAME_POINTER);
        return true;
    case ZYDIS_MNEMONIC_ADD:
    case ZYDIS_MNEMONIC_SUB:
        if (reg == OTHER_REGISTER || source->type != ZYDIS_OPERAND_TYPE_IMMEDIATE)
            return false;
        add_effect(to, ASSIGNS, reg, reg,
                   mnemonic == ZYDIS_MNEMONIC_ADD ? source->imm.value.s : -source->imm.value.s);
        return true;
    case ZYDIS_MNEMONIC_LEA:
        add_effect(to, ASSIGNS, reg, base_of(source), source->mem.disp.value);
        return reg != OTHER_REGISTER;
    case ZYDIS_MNEMONIC_MOV:
        if (target->type == ZYDIS_OPERAND_TYPE_MEMORY)
            add_effect(to, STORES, register_in(source), base_of(target), target->mem.disp.value);
        else if (source->type == ZYDIS_OPERAND_TYPE_MEMORY)
            add_effect(to, LOADS, reg, base_of(source), source->mem.disp.value);
        else
            add_effect(to, ASSIGNS, reg, register_in(source), 0);
        return to->effect_count;
    default:
        return false;
    }
}

struct instruction decode_x86(const uint8_t *bytes, size_t size) {
    ZydisDecoder decoder;
    ZydisDecodedInstruction decoded;
    ZydisDecodedOperand operands[ZYDIS_MAX_OPERAND_COUNT];
    ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
    bool is_padding = size >= 2 && !bytes[0] && !bytes[1];
    if (is_padding ||
        !ZYAN_SUCCESS(ZydisDecoderDecodeFull(&decoder, bytes, size, &decoded, operands)))
        return (struct instruction){.flow = FLOW_STOPS};

    struct instruction instruction = {.flow = flow_of(&decoded, operands), .size = decoded.length};
    if (instruction.flow == FLOW_BRANCHES || instruction.flow == FLOW_JUMPS)
        instruction.distance = decoded.length + operands[0].imm.value.s;
    if (instruction.flow != FLOW_GOES_ON ||
        add_usual_effects(&instruction, decoded.mnemonic, operands))
        return instruction;
    for (const ZydisDecodedOperand *operand = operands; operand < operands + decoded.operand_count;
         operand++)
        if (operand->type == ZYDIS_OPERAND_TYPE_REGISTER &&
            operand->actions & ZYDIS_OPERAND_ACTION_MASK_WRITE)
            add_clobber(&instruction, frame_register(ZydisRegisterGetLargestEnclosing(
                                          decoder.machine_mode, operand->reg.value)));
    return instruction;
}

#endif
