// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Gives each code object a key, and describes it at first sight, so that its names outlive it.
//
// Its address is no identity: a successor often has the same, and so have its name and its file.
#pragma once

#include "walk.h"

#define MOST_DESCRIBED_BYTES (128 << 10)  // for one sample
#define LONGEST_TEXT (1 << 28)

// In a str's state.
#define WIDTH_OF(state) ((state) >> 2 & 7)
#define IS_COMPACT(state) ((state) >> 5 & 1)
#define IS_ASCII(state) ((state) >> 6 & 1)

// The lesser, with no branch, in a form that the verifier knows to be within the mask.
INLINE u64 at_most(u64 value, u64 limit, u64 mask) {
    value &= LONGEST_TEXT - 1;
    return opaque(value - is_less(limit, value) * (value - limit)) & mask;
}

// Finds a str's characters. Returns a hash of what else tells it apart.
INLINE u64 open_text(struct walk *w, u64 object, struct text *text) {
    const struct pm_python_layout *layout = &w->build.layout;
    read_user(w, w->header_words, sizeof w->header_words, object);
    u64 state = (u8)w->header_words[PM_PY_TEXT_STATE / 8];
    u64 wider = layout->compact_size - layout->ascii_size;
    text->width = WIDTH_OF(state);
    text->size = w->header_words[PM_PY_OBJECT_SIZE / 8] * text->width;
    text->address = object + layout->compact_size - IS_ASCII(state) * wider;
    if (!IS_COMPACT(state))  // it is of a subclass
        text->address = user_word(w, object + layout->compact_size);
    u64 cached_hash = w->header_words[PM_PY_TEXT_STATE / 8 - 1];
    return mix(mix(mix(object, w->header_words[PM_PY_OBJECT_TYPE / 8]), text->size), cached_hash);
}

INLINE void read_end(struct walk *w, u64 *to, u64 room, const struct text *text) {
    u64 size = at_most(text->size, room, 255);
    read_user(w, to, size, text->address + text->size - size);
}

// Finds the texts of the code object in `code_words`, and returns its key.
INLINE u64 key_of(struct walk *w) {
    const struct pm_python_layout *layout = &w->build.layout;
    u64 key = mix(w->seed, w->code);
    key = mix(key, MEMBER(u32, w->code_words, layout->code_first_line));
    key = mix(key,
              MEMBER(u32, w->code_words, layout->code_version) * is_less(0, layout->code_version));
    key = mix(key, open_text(w, MEMBER(u64, w->code_words, layout->code_name), &w->name));
    key = mix(key, open_text(w, MEMBER(u64, w->code_words, layout->code_file), &w->file));
    copy_own(&w->excerpts, sizeof w->excerpts, &w->zeros);
    read_end(w, w->excerpts.name, sizeof w->excerpts.name, &w->name);
    read_end(w, w->excerpts.file, sizeof w->excerpts.file, &w->file);

    // A line table is seldom read, so its page may not be there. That costs only the lines.
    u64 faults = w->faults;
    u64 lines = MEMBER(u64, w->code_words, layout->code_lines);
    w->lines.address = lines + PM_PY_BYTES_DATA;
    w->lines.size = user_word(w, lines + PM_PY_OBJECT_SIZE);
    read_user(w, w->excerpts.lines, at_most(w->lines.size, sizeof w->excerpts.lines, 255),
              w->lines.address);
    w->lines.size |= w->faults & LONGEST_TEXT;  // so it counts as longer than what is sent
    w->faults = faults;
    key = mix(mix(key, lines), w->lines.size);

    const u64 *words = (const u64 *)&w->excerpts;
    UNROLLED
    for (u32 i = 0; i < sizeof w->excerpts / sizeof *words; i++)
        key = mix(key, words[i]);
    return key;
}

INLINE int is_text(struct walk *w, u64 offset) {
    u64 type = user_word(w, MEMBER(u64, w->code_words, offset) + PM_PY_OBJECT_TYPE);
    return (user_word(w, type + PM_PY_TYPE_FLAGS) & PM_PY_IS_TEXT) != 0;
}

// Sends the code object's texts. Returns any shortfall.
static u64 describe(void *ctx, struct walk *w) {
    const struct pm_python_layout *layout = &w->build.layout;
    struct pm_description *code = room_for_description();
    if (!code || w->described_bytes > MOST_DESCRIBED_BYTES)
        return PM_NO_ROOM;
    if (!(is_text(w, layout->code_name) & is_text(w, layout->code_file)))
        return PM_HALF_BUILT;
    u64 name_size = at_most(w->name.size, PM_LONGEST_FUNCTION_TEXT, 4095);
    u64 file_size = at_most(w->file.size, PM_LONGEST_FUNCTION_TEXT, 4095);
    u64 lines_size = at_most(w->lines.size, PM_LONGEST_LINE_TABLE, 16383);
    read_user(w, code->bytes, name_size, w->name.address);
    read_user(w, code->bytes + name_size, file_size, w->file.address);
    if (w->faults)
        return PM_UNREADABLE;
    u64 failed =
        copy_from_target(code->bytes + name_size + file_size, lines_size, w->lines.address);
    lines_size = opaque(lines_size * (1 - opaque(failed >> 63))) & 16383;
    code->message = PM_DESCRIPTION;
    code->minor = w->build.minor;
    code->name_width = w->name.width;
    code->file_width = w->file.width;
    code->key = w->key;
    code->uid = w->stack.uid;
    code->first_line = MEMBER(u32, w->code_words, layout->code_first_line);
    code->name_size = name_size;
    code->file_size = file_size;
    code->lines_size = lines_size;
    code->lacks_lines = lines_size != w->lines.size;
    u64 size = code->bytes - &code->message + name_size + file_size + lines_size;
    w->described_bytes += size;
    return send_message(ctx, &code->message, size) ? PM_NO_ROOM : 0;
}

// Reads the code object at an address, and sets `key`. Returns any shortfall.
static u64 identify(void *ctx, struct walk *w, u64 code) {
    u64 size = w->build.layout.code_size;
    w->code = code;
    read_user(w, w->code_words, size & 255, code);
    // A program that embeds Python may have a copy of PyCode_Type, so its address is not known.
    u64 type = w->code_words[PM_PY_OBJECT_TYPE / 8];
    if (w->faults)
        return PM_UNREADABLE;
    if (type != w->code_type && user_word(w, type + PM_PY_TYPE_BASIC_SIZE) != size)
        return PM_HALF_BUILT;
    w->code_type = type;
    w->key = key_of(w);
    u64 *known = described_slot(w->key);
    if (w->faults || !known)
        return PM_UNREADABLE;
    if (*known == w->key)
        return 0;
    u64 shortfall = describe(ctx, w);
    if (!shortfall)
        *known = w->key;
    return shortfall;
}
