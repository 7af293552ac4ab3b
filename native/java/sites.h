// Keeps what is known of each JVM and of the addresses in it, and the requests for what is not. All
// zeros is a cache that is off.
#pragma once

#include "base/intern.h"
#include "java/api.h"

enum { RECALLED_EPOCHS = 8 };

struct jvm {
    uint32_t number;
    uint32_t generation;                  // of its answers, which goes up with its epoch
    uint64_t lasted_ns[RECALLED_EPOCHS];  // by generation: the last look at each earlier epoch
    struct pm_java_look look;             // the latest that succeeded
    uint64_t calm_ns;                     // the first look at this epoch
    uint64_t failed_until_ns;
    uint8_t failure;  // a shortfall
    bool is_asked;    // to be looked at
};

struct java_sites {
    bool is_on;
    struct jvm jvms[PM_MOST_JVMS];  // by their numbers
    struct intern keys;
    struct buffer places;   // by key: where its answer is, plus 1
    struct buffer answers;  // sites, with their frames
    struct buffer requests;
};

static inline const struct pm_java_frame *frames_at(const struct pm_java_site *site) {
    return (const struct pm_java_frame *)(site + 1);
}

// Returns an answer that has not run out by a time, or asks for one and returns NULL. An answer
// lasts until the next is told.
const struct pm_java_site *java_sites_find(struct java_sites *sites, struct pm_java_request request,
                                           uint64_t time_ns);
// Returns an answer from an earlier epoch that held at a time, or NULL. It asks nothing.
const struct pm_java_site *java_sites_recall(struct java_sites *sites,
                                             struct pm_java_request request, uint64_t time_ns);
// Has an answer no longer run out.
void java_sites_keep_for_epoch(const struct pm_java_site *site);
// Returns a JVM by its number, or NULL if it has been dropped.
struct jvm *java_sites_jvm(struct java_sites *sites, uint64_t number);
void java_sites_ask_for_look(struct java_sites *sites, struct jvm *jvm);
size_t java_sites_take_requests(struct java_sites *sites, struct pm_java_request *to, size_t room);

void java_sites_tell_look(struct java_sites *sites, uint32_t number,
                          const struct pm_java_look *look);
// Takes an answer for each request. They are made from untrusted memory, and so are checked.
void java_sites_tell(struct java_sites *sites, const struct pm_java_request *requests, size_t count,
                     const uint8_t *answers, size_t size);
// Drops all the answers.
void java_sites_forget(struct java_sites *sites);
void java_sites_deinit(struct java_sites *sites);
