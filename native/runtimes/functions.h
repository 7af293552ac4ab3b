// Keeps the code objects and methods that have been described, and turns a frame into the word that
// is stored for it: its function's number, and its line. All zeros is an empty table.
//
// There are two generations. When the younger is full the older is dropped, and the owner has
// everything described again.
#pragma once

#include "base/intern.h"
#include "records.h"
#include "runtimes/messages.h"

struct generation {
    struct intern keys;          // each with its uid
    struct buffer codes_by_key;  // numbers in `codes`
    struct intern codes;         // line tables, each with the number of its name
    struct intern names;         // with their files
    struct buffer told;          // by name: the last segment that has had it
    uint64_t first_function;     // the number of its first name
};

// A function that the present segment has yet to be told of.
struct untold {
    struct pm_entry entry;
    const uint8_t *text;
    size_t size;
};

struct functions {
    struct generation younger, older;
    uint32_t segment;
    struct intern users;
    struct buffer spent;  // by user: the bytes of names in this segment, less what it has earned
    struct known_word *known_words;
    struct buffer scratch;

    // The owner stores these before the next call that describes any, and empties it.
    struct buffer untold;
    bool wants_new_epoch;  // the owner resets this
};

// Takes a description of that many bytes. Returns false if it is malformed.
bool functions_describe(struct functions *functions, const struct pm_description *code,
                        size_t size);
// Adds what one sample earns to a user's budget for names.
void functions_note_sample(struct functions *functions, uint32_t uid);
// Returns a frame's word, or 0 if its code is not known or its user's budget is spent.
uint64_t functions_word(struct functions *functions, uint32_t uid, uint64_t key, int32_t offset);
// Has every function told again when it is next met.
void functions_begin_segment(struct functions *functions);
void functions_deinit(struct functions *functions);
