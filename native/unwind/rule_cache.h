// What the unwinder has asked, and been told: which binary a mapping shows, and the rule at each
// place in one. It is emptied when it is full. All zeros is an empty one.
#pragma once

#include "base/intern.h"
#include "unwind/api.h"
#include "unwind/rule.h"

struct rule_cache {
    struct intern requests;
    struct buffer answers;  // for each request: a binary, a rule's number plus one, or 0
    uint32_t taken;         // how many requests have been handed over
    struct intern rules;    // few are distinct
};

// Returns the rule for a pc in this code, or requests it and returns NULL. It lasts until the next
// answer comes.
const struct rule *rule_cache_find(struct rule_cache *cache, struct pm_code *code, uint64_t pc,
                                   bool is_return);
// Does the same for generated code, by the instructions that the process itself has there at about
// this time.
const struct rule *rule_cache_read(struct rule_cache *cache, const struct pm_code *code,
                                   uint32_t pid, uint64_t time_ns, uint64_t pc, bool is_return);
size_t rule_cache_take_requests(struct rule_cache *cache, struct pm_rule_request *to, size_t room);
// As pm_drain_tell_binary and pm_drain_tell_rules.
void rule_cache_tell_binary(struct rule_cache *cache, const struct pm_rule_request *request,
                            uint32_t binary);
void rule_cache_tell_rules(struct rule_cache *cache, const struct pm_rule_request *requests,
                           size_t count, const uint8_t *rules, size_t size);
void rule_cache_make_room(struct rule_cache *cache);
void rule_cache_deinit(struct rule_cache *cache);
