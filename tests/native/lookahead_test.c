// Rules that are read from instructions. Built with ASan and UBSan.
// Usage: lookahead_test CASE
#include <assert.h>
#include <stdlib.h>

#include "cases.h"
#include "elf/lookahead.h"

#define X86(text) (&(struct code){(const uint8_t *)text, sizeof text - 1, 0, false})
#define ARM64(...)                                                                                 \
    (&(struct code){(const uint8_t *)(uint32_t[]){__VA_ARGS__}, sizeof((uint32_t[]){__VA_ARGS__}), \
                    0, true})

static int32_t cfa_at(const struct code *code, uint64_t offset, bool is_return) {
    struct rule rule = look_ahead(code, offset, is_return);
    assert(rule.kind == RULE_TERMS && !(rule.flags & RULE_IS_GUESS));
    return rule.cfa.offset;
}

static void the_frame_pointer_serves_only_between_prologue_and_epilogue(void) {
    // push rbp; mov rbp, rsp; call; leave; ret
    const struct code *code = X86("\x55\x48\x89\xe5\xe8\0\0\0\0\xc9\xc3");
    assert(cfa_at(code, 0, false) == 8 && cfa_at(code, 1, false) == 16 &&
           cfa_at(code, 10, false) == 8);
    assert(look_ahead(code, 4, false).kind == RULE_FRAME_POINTER &&
           look_ahead(code, 9, true).kind == RULE_FRAME_POINTER);
}

static void a_call_that_never_returns_does_not_borrow_the_next_functions_frame(void) {
    // call; then another function: sub rsp, 8; add rsp, 8; ret
    const struct code *code = X86("\xe8\0\0\0\0\x48\x83\xec\x08\x48\x83\xc4\x08\xc3");
    assert(look_ahead(code, 0, false).kind == RULE_UNPROVEN &&
           look_ahead(code, 5, true).kind == RULE_UNPROVEN);
}

static void a_path_with_no_call_is_preferred(void) {
    // jz (the add); call; pop rax; ret; add rsp, 24; ret
    assert(cfa_at(X86("\x74\x07\xe8\0\0\0\0\x58\xc3\x48\x83\xc4\x18\xc3"), 0, false) == 32);
}

static void an_indirect_jump_gives_only_a_guess(void) {
    struct rule rule = look_ahead(X86("\x5b\xff\xe0"), 0, false);  // pop rbx; jmp rax
    assert(rule.kind == RULE_TERMS && rule.flags & RULE_IS_GUESS && rule.cfa.offset == 16);
}

static void arm64_has_its_return_address_in_a_register_until_it_is_saved(void) {
    // stp x29, x30, [sp, #-48]!; mov x29, sp; blr x0; ldp x29, x30, [sp], #48; ret
    const struct code *code = ARM64(0xa9bd7bfd, 0x910003fd, 0xd63f0000, 0xa8c37bfd, 0xd65f03c0);
    for (uint64_t at = 0; at <= 16; at += 4) {
        bool is_saved = at && at < 16;
        struct rule rule = look_ahead(code, at, false);
        assert(cfa_at(code, at, false) == (is_saved ? 48 : 0) && rule.saves[0].is_load == is_saved);
    }
}

static void any_bytes_give_a_rule_that_stays_above_the_stack_pointer(void) {
    for (int turn = 0; turn < 40000 / SLOWNESS; turn++) {
        size_t size = random_word() % 200;
        uint8_t *bytes = malloc(size + 1);
        for (size_t i = 0; i < size; i++)
            bytes[i] = (uint8_t)random_word();
        struct rule rule = look_ahead(&(struct code){bytes, size, random_word() % 300, turn & 1},
                                      random_word() % 210, turn & 2);
        assert(rule.kind == RULE_UNPROVEN || rule.kind == RULE_FRAME_POINTER ||
               (rule.count && rule.cfa.offset >= 0));
        free(bytes);
    }
}

MAIN((void)0, (void)0, CASE(the_frame_pointer_serves_only_between_prologue_and_epilogue),
     CASE(a_call_that_never_returns_does_not_borrow_the_next_functions_frame),
     CASE(a_path_with_no_call_is_preferred), CASE(an_indirect_jump_gives_only_a_guess),
     CASE(arm64_has_its_return_address_in_a_register_until_it_is_saved),
     CASE(any_bytes_give_a_rule_that_stays_above_the_stack_pointer))
