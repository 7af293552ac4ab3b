#include "java/stack_messages.h"

#define HEADER_SIZE offsetof(struct pm_java_stack, bytes)

const struct pm_java_stack *java_message_in(const void *bytes, size_t size) {
    const struct pm_java_stack *message = bytes;
    bool is_sound = size >= HEADER_SIZE && message->message == PM_JAVA_STACK &&
                    message->size <= size - HEADER_SIZE;
    return is_sound ? message : NULL;
}

void java_hold_message(struct buffer *held, const struct pm_java_stack *piece) {
    struct pm_java_stack *whole = (struct pm_java_stack *)java_message_in(held->bytes, held->size);
    if (piece->is_first || !whole || whole->address + whole->size != piece->address) {
        buffer_clear(held);
        buffer_add(held, piece, HEADER_SIZE + piece->size);
        return;
    }
    whole->size += piece->size;
    whole->is_last = piece->is_last;
    buffer_add(held, piece->bytes, piece->size);
}

void java_complete_state(struct user_state *state, uint64_t sp, const struct pm_java_stack *message,
                         struct buffer *room) {
    state->stamp = message->stamp;
    state->has_stamp = message->has_stamp;
    uint64_t overlap = sp + state->stack_size - message->address;
    if (!state->is_present || !state->is_cut || overlap >= message->size)
        return;
    buffer_clear(room);
    buffer_add(room, state->stack, state->stack_size);
    buffer_add(room, (const uint8_t *)message + HEADER_SIZE + overlap, message->size - overlap);
    if (room->failed)
        return;
    state->stack = room->bytes;
    state->stack_size = room->size;
    state->is_cut = message->address + message->size < message->top;
}
