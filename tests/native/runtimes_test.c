// The messages of the reader of Python's frames, and how its frames are woven among native ones.
#include <assert.h>

#include "cases.h"
#include "runtimes/line_tables.h"
#include "runtimes/python_stacks.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define WORDS(...) (uint64_t[]){__VA_ARGS__}, LENGTH(((uint64_t[]){__VA_ARGS__}))
#define FRAMES(...) \
    (struct runtime_frame[]){__VA_ARGS__}, LENGTH(((struct runtime_frame[]){__VA_ARGS__}))

enum { HOT = 0x1010, COLD = 0x900, SORT = 0x3000, CALL = 0x4000, START = 0x5000 };
enum { PY = PM_CONTEXT_RUNTIME, C = PM_CONTEXT_CALLERS, WHOLE = PM_ENDS_AT_ENTRY };

static struct functions functions;
static struct python_stacks python = {.functions = &functions};
static struct weaver weaver;
static struct buffer held;
static struct runtime_stack *stack;
static struct frame_bounds bounds;
static struct pm_sample sample;

static void tear_down(void) {
    python_stacks_deinit(&python);
    functions_deinit(&functions);
    weaver_deinit(&weaver);
    buffer_deinit(&held);
    free(stack);
}

static void given_frames(const struct runtime_frame *frames, size_t count) {
    stack = realloc(stack, runtime_stack_size((uint32_t)count));
    *stack = (struct runtime_stack){(uint64_t)PY, 0x1000, 0x100, .count = (uint32_t)count};
    memcpy(stack->frames, frames, count * sizeof *frames);
}

static void weave_with(uint64_t ip, const uint64_t *callers, size_t depth) {
    sample = (struct pm_sample){.ip = ip, .callers = callers, .depth = (uint32_t)depth};
    weave(&weaver, &sample, stack, bounds, NULL);
}

static bool has_callers(const uint64_t *words, size_t count) {
    return sample.depth == count && !memcmp(sample.callers, words, count * sizeof *words);
}

static void a_run_goes_to_the_frame_that_holds_its_anchor_whatever_its_address(void) {
    given_frames(FRAMES({1, 0, false}, {2, 350, true}));
    bounds = (struct frame_bounds){WORDS(100, 200, 300, 400, 500)};
    weave_with(HOT, WORDS(SORT, COLD, START, WHOLE));
    assert(has_callers(WORDS(SORT, COLD, PY, 1, 2, C, START, WHOLE)));
}

static void with_no_anchors_a_spare_evaluator_is_the_innermost(void) {
    given_frames(FRAMES({1, 0, true}));
    weave_with(HOT, WORDS(SORT, HOT, START, WHOLE));
    assert(has_callers(WORDS(SORT, HOT, PY, 1, C, START, WHOLE)));
}

static void a_cold_part_is_known_by_the_call_that_entered_it(void) {
    given_frames(FRAMES({1, 0, true}));
    weave_with(COLD, WORDS(CALL, START, WHOLE));
    assert(has_callers(WORDS(PM_GAP, PY, 1, PM_ENDS_UNKNOWN)));
    weave_with(HOT, WORDS(CALL, START, WHOLE));
    weave_with(COLD, WORDS(CALL, START, WHOLE));
    assert(has_callers(WORDS(PY, 1, C, CALL, START, WHOLE)));
}

static void runs_beyond_the_native_stack_follow_a_gap(void) {
    given_frames(FRAMES({1, 150, true}, {2, 900, true}));
    bounds = (struct frame_bounds){WORDS(100, 200)};
    weave_with(HOT, WORDS(SORT, PM_ENDS_DEEPER));
    assert(has_callers(WORDS(PY, 1, C, SORT, PM_GAP, PY, 2, PM_ENDS_DEEPER)));
}

static void nothing_passes_for_the_caller_of_a_stack_that_was_cut(void) {
    given_frames(FRAMES({1, 0, true}));
    stack->is_cut = true;
    weave_with(SORT, WORDS(HOT, CALL, START, WHOLE));
    assert(has_callers(WORDS(HOT, PY, 1, C, PM_RUNTIME_CUT, PM_ENDS_DEEPER)));
}

static void describe(uint32_t uid, uint64_t key, uint16_t name_size) {
    static struct pm_description code;
    code = (struct pm_description){.message = PM_DESCRIPTION,
                                   .minor = 9,
                                   .name_width = 1,
                                   .file_width = 1,
                                   .key = key,
                                   .uid = uid,
                                   .first_line = 7,
                                   .name_size = name_size};
    memcpy(code.bytes, &key, sizeof key);
    assert(python_take_message(&python, &code, sizeof code, &held));
}

static uint64_t word_of(uint32_t uid, uint64_t key) {
    buffer_clear(&functions.untold);
    return functions_word(&functions, uid, key, 0);
}

static void a_key_is_one_users_and_its_function_is_told_once_in_each_segment(void) {
    describe(1000, 5, 8);
    assert(!word_of(1001, 5));
    for (int segment = 0; segment < 2; segment++) {
        assert(word_of(1000, 5) == (1 << PM_LINE_BITS | 7) && functions.untold.size);
        assert(word_of(1000, 5) && !functions.untold.size);
        functions_begin_segment(&functions);
    }
}

static void one_users_flood_costs_another_nothing_and_no_number_is_given_twice(void) {
    uint64_t latest = 0, named = 0;
    for (uint64_t key = 1; key <= 8000; key++) {
        describe(1000, key, 4000);
        named += word_of(1000, key) != 0;
        describe(1001, key << 32, 8);
        assert(word_of(1001, key << 32) > latest);
        latest = word_of(1001, key << 32);
    }
    assert(named > 1000 && named < 1100 && functions.wants_new_epoch);
    assert(functions.younger.names.count + functions.older.names.count < 9000);
}

static void random_messages_and_line_tables_are_never_read_past_their_end(void) {
    unsigned taken = 0;
    for (int i = 0; i < 200000 / SLOWNESS; i++) {
        size_t size = 8 * (1 + random_word() % 40);
        uint8_t *bytes = malloc(size);
        for (size_t at = 0; at < size; at++)
            bytes[at] = random_word() % 3 ? 0 : (uint8_t)(random_word() % (i % 2 ? 256 : 3));
        buffer_clear(&held);
        taken += python_take_message(&python, bytes, size, &held);
        if (held.size)
            python_stack_in(&python, &held, &python.counts);
        struct line_table table = {bytes, size, INT32_MAX, (uint8_t)(9 + i % 3), false};
        line_at(&table, (int32_t)(random_word() % 1000));
        free(bytes);
    }
    assert(taken > 100);
}

MAIN((void)0, tear_down(), CASE(a_run_goes_to_the_frame_that_holds_its_anchor_whatever_its_address),
     CASE(with_no_anchors_a_spare_evaluator_is_the_innermost),
     CASE(a_cold_part_is_known_by_the_call_that_entered_it),
     CASE(runs_beyond_the_native_stack_follow_a_gap),
     CASE(nothing_passes_for_the_caller_of_a_stack_that_was_cut),
     CASE(a_key_is_one_users_and_its_function_is_told_once_in_each_segment),
     CASE(one_users_flood_costs_another_nothing_and_no_number_is_given_twice),
     CASE(random_messages_and_line_tables_are_never_read_past_their_end))
