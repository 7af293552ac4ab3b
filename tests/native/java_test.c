// What the unwinder keeps of JVMs' answers, and the messages that carry a deep stack.
#include <assert.h>

#include "cases.h"
#include "java/crossing.h"
#include "java/stack_messages.h"

static struct functions functions;
static struct java_stage stage = {.functions = &functions};
static struct java_sites *const sites = &stage.sites;
static struct buffer held, room;
static const struct pm_java_request request = {0x1000, 1, PM_JAVA_RETURN};

static void tear_down(void) {
    java_sites_deinit(sites);
    functions_deinit(&functions);
    buffer_deinit(&held);
    buffer_deinit(&room);
}

static void look(uint64_t epoch, uint64_t time_ns) {
    java_sites_tell_look(sites, 1, &(struct pm_java_look){.time_ns = time_ns, .epoch = epoch});
}

static void tell(int32_t frame_bytes, uint64_t since_ns, uint64_t until_ns) {
    struct pm_java_site site = {since_ns, until_ns, .frame_bytes = frame_bytes};
    java_sites_tell(sites, &request, 1, (const uint8_t *)&site, sizeof site);
}

static size_t requests_taken(void) {
    struct pm_java_request taken[4];
    return java_sites_take_requests(sites, taken, 4);
}

static void an_address_is_asked_about_once_until_its_answer_runs_out(void) {
    look(1, 10);
    assert(!java_sites_find(sites, request, 5) && !java_sites_find(sites, request, 6));
    assert(requests_taken() == 1);
    tell(32, 0, 20);
    assert(java_sites_find(sites, request, 20)->frame_bytes == 32 && !requests_taken());
    assert(!java_sites_find(sites, request, 21) && requests_taken() == 1);
}

static void an_answer_holds_only_up_to_the_last_look_at_its_epoch(void) {
    look(1, 10);
    tell(32, 3, UINT64_MAX);
    look(1, 20);
    look(2, 30);
    assert(!java_sites_find(sites, request, 25));
    assert(java_sites_recall(sites, request, 20)->frame_bytes == 32);
    assert(!java_sites_recall(sites, request, 21) && !java_sites_recall(sites, request, 2));
}

// The sanitizers see any read beyond the bytes.
static void any_bytes_give_answers_that_are_sound(void) {
    for (int turn = 0; turn < 20000 / SLOWNESS; turn++) {
        size_t size = random_word() % 200;
        uint8_t *bytes = malloc(size + !size);
        for (size_t i = 0; i < size; i++)
            bytes[i] = (uint8_t)(random_word() % 16 ? random_word() % 8 / 7 : random_word());
        java_tell_look(&stage, 1, &(struct pm_java_look){.epoch = 1}, bytes, size);
        java_sites_tell(sites, &request, 1, bytes, size);
        free(bytes);
        const struct pm_java_site *site = java_sites_find(sites, request, 0);
        assert(site->step < PM_JAVA_STEPS && site->frame_bytes >= 0);
        assert(site->base_register < PC || site->base_register == PM_NO_REGISTER);
        const uint8_t *end = sites->answers.bytes + sites->answers.size;
        assert((const uint8_t *)(frames_at(site) + site->count) == end);
    }
}

static void hold(uint64_t address, const char *bytes, bool is_first) {
    static struct pm_java_stack piece = {.message = PM_JAVA_STACK, .top = 0x108};
    piece.address = address;
    piece.size = strlen(bytes);
    piece.is_first = is_first;
    memcpy(piece.bytes, bytes, piece.size);
    java_hold_message(&held, &piece);
}

static struct user_state completed(void) {
    struct user_state state = {
        .stack = (const uint8_t *)"abc", .stack_size = 3, .is_cut = true, .is_present = true};
    java_complete_state(&state, 0x100, java_message_in(held.bytes, held.size), &room);
    return state;
}

static void pieces_carry_on_the_kernels_copy_of_a_stack(void) {
    hold(0x102, "cde", true);
    assert(completed().stack_size == 5 && completed().is_cut);
    hold(0x105, "fgh", false);
    struct user_state state = completed();
    assert(state.stack_size == 8 && !memcmp(state.stack, "abcdefgh", 8) && !state.is_cut);
}

static void nothing_is_joined_across_a_piece_that_was_lost(void) {
    hold(0x102, "cd", true);
    hold(0x106, "gh", false);
    assert(completed().stack_size == 3 && completed().is_cut);
}

MAIN((void)0, tear_down(), CASE(an_address_is_asked_about_once_until_its_answer_runs_out),
     CASE(an_answer_holds_only_up_to_the_last_look_at_its_epoch),
     CASE(any_bytes_give_answers_that_are_sound), CASE(pieces_carry_on_the_kernels_copy_of_a_stack),
     CASE(nothing_is_joined_across_a_piece_that_was_lost))
