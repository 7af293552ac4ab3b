#include "unwind/rule_cache.h"

#define MAX_RULE_BYTES (1 << 20)
// Nothing tells when generated code is overwritten, so its rules are read afresh this often.
#define READING_LIFE_NS 4000000000ull

// These have no saves to read.
static const struct rule unknown = {.kind = RULE_UNKNOWN};
static const struct rule generated = {.kind = RULE_GENERATED};

// Returns the place of a request's answer, adding the request if it is new. NULL for want of
// memory.
static uint32_t *answer_to(struct rule_cache *cache, const struct pm_rule_request *request) {
    uint32_t number = intern(&cache->requests, request, sizeof *request);
    if (number * sizeof number >= cache->answers.size)
        buffer_add_u32(&cache->answers, 0);
    return cache->requests.failed || cache->answers.failed
               ? NULL
               : (uint32_t *)cache->answers.bytes + number;
}

static const struct rule *rule_for(struct rule_cache *cache, struct pm_rule_request request) {
    const uint32_t *answer = answer_to(cache, &request);
    size_t size;
    return answer && *answer ? intern_key(&cache->rules, *answer - 1, &size) : NULL;
}

const struct rule *rule_cache_find(struct rule_cache *cache, struct pm_code *code, uint64_t pc,
                                   bool is_return) {
    if (code->binary == PM_UNSOUGHT) {
        struct pm_rule_request request = {code->inode, code->mapped_ns, code->device, PM_UNSOUGHT,
                                          code->path_crc};
        const uint32_t *answer = answer_to(cache, &request);
        if (!answer || !*answer)
            return NULL;
        code->binary = *answer;
    }
    if (code->binary == PM_NO_FILE)
        return &generated;
    uint64_t site = site_of(pc - is_return - code->start + code->offset, is_return);
    return rule_for(cache, (struct pm_rule_request){.key = site, .binary = code->binary});
}

const struct rule *rule_cache_read(struct rule_cache *cache, const struct pm_code *code,
                                   uint32_t pid, uint64_t time_ns, uint64_t pc, bool is_return) {
    uint64_t age_ns = time_ns > code->mapped_ns ? time_ns - code->mapped_ns : 0;
    uint64_t since_ns = code->mapped_ns + age_ns / READING_LIFE_NS * READING_LIFE_NS;
    return rule_for(cache, (struct pm_rule_request){site_of(pc - is_return, is_return), since_ns,
                                                    pid, PM_NO_FILE, 0});
}

size_t rule_cache_take_requests(struct rule_cache *cache, struct pm_rule_request *to, size_t room) {
    size_t count = 0, size;
    for (; count < room && cache->taken < cache->answers.size / sizeof(uint32_t); cache->taken++)
        if (!((uint32_t *)cache->answers.bytes)[cache->taken])
            memcpy(&to[count++], intern_key(&cache->requests, cache->taken, &size), sizeof *to);
    return count;
}

void rule_cache_tell_binary(struct rule_cache *cache, const struct pm_rule_request *request,
                            uint32_t binary) {
    uint32_t *answer = answer_to(cache, request);
    if (answer)
        *answer = binary;
}

// Copies a rule out of an answer. The worker has parsed an untrusted file, so the rule is checked.
static bool read_rule(const uint8_t *from, size_t size, struct rule *rule) {
    memcpy(rule, from, size < sizeof *rule ? size : sizeof *rule);
    if (size < rule_size(&unknown) || rule->count > MAX_SAVES || rule_size(rule) > size)
        return false;
    for (unsigned i = 0; i < rule->count; i++)
        if (rule->saves[i].target > PC || rule->saves[i].base > CFA)
            return false;
    return rule->kind < RULE_KINDS && rule->cfa.base <= PC && rule->record_offset != INT32_MIN;
}

void rule_cache_tell_rules(struct rule_cache *cache, const struct pm_rule_request *requests,
                           size_t count, const uint8_t *rules, size_t size) {
    for (size_t i = 0, at = 0; i < count; i++) {
        struct rule rule;
        if (at < size && read_rule(rules + at, size - at, &rule)) {
            at += rule_size(&rule);
        } else {
            rule = unknown;
            at = size;
        }
        uint32_t number = intern(&cache->rules, &rule, rule_size(&rule));
        uint32_t *answer = answer_to(cache, &requests[i]);
        if (answer && !cache->rules.failed)
            *answer = number + 1;
    }
}

void rule_cache_make_room(struct rule_cache *cache) {
    if (cache->requests.count >= PM_MAX_RULES || cache->rules.keys.size >= MAX_RULE_BYTES ||
        cache->requests.failed || cache->answers.failed || cache->rules.failed)
        rule_cache_deinit(cache);
}

void rule_cache_deinit(struct rule_cache *cache) {
    intern_deinit(&cache->requests);
    intern_deinit(&cache->rules);
    buffer_deinit(&cache->answers);
    cache->taken = 0;
}
