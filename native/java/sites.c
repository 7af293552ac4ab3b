#include "java/sites.h"

#include "unwind/rule.h"

#define MOST_KEYS 131072
#define MOST_ANSWER_BYTES (12 << 20)
#define ASKED UINT32_MAX  // in the place of a place

struct key {
    struct pm_java_request request;
    uint64_t generation;
};

struct jvm *java_sites_jvm(struct java_sites *sites, uint64_t number) {
    struct jvm *jvm = &sites->jvms[number % PM_MOST_JVMS];
    return number && jvm->number == number ? jvm : NULL;
}

// Returns NULL for want of memory.
static uint32_t *place_of(struct java_sites *sites, struct pm_java_request request) {
    const struct jvm *jvm =
        request.subject == PM_JAVA_PROCESS ? NULL : java_sites_jvm(sites, request.jvm);
    struct key key = {request, jvm ? jvm->generation : 0};
    uint32_t number = intern_fixed(&sites->keys, &key, sizeof key);
    if (number * sizeof number >= sites->places.size)
        buffer_add_u32(&sites->places, 0);
    bool has_failed = sites->keys.failed || sites->places.failed;
    return has_failed ? NULL : (uint32_t *)sites->places.bytes + number;
}

const struct pm_java_site *java_sites_find(struct java_sites *sites, struct pm_java_request request,
                                           uint64_t time_ns) {
    uint32_t *place = place_of(sites, request);
    if (!place || *place == ASKED)
        return NULL;
    const struct pm_java_site *site = *place ? (void *)(sites->answers.bytes + *place - 1) : NULL;
    if (site && time_ns <= site->until_ns)
        return site;
    buffer_add(&sites->requests, &request, sizeof request);
    *place = ASKED;
    return NULL;
}

const struct pm_java_site *java_sites_recall(struct java_sites *sites,
                                             struct pm_java_request request, uint64_t time_ns) {
    const struct jvm *jvm = java_sites_jvm(sites, request.jvm);
    for (uint32_t age = 1; jvm && age <= RECALLED_EPOCHS && age <= jvm->generation; age++) {
        struct key key = {request, jvm->generation - age};
        uint32_t number;
        if (time_ns > jvm->lasted_ns[key.generation % RECALLED_EPOCHS])
            return NULL;
        if (sites->places.failed || !intern_find(&sites->keys, &key, sizeof key, &number))
            continue;
        uint32_t place = ((const uint32_t *)sites->places.bytes)[number];
        if (!place || place == ASKED)
            continue;
        const struct pm_java_site *site = (void *)(sites->answers.bytes + place - 1);
        if (site->since_ns <= time_ns && time_ns <= site->until_ns && !site->shortfall)
            return site;
    }
    return NULL;
}

void java_sites_keep_for_epoch(const struct pm_java_site *site) {
    ((struct pm_java_site *)site)->until_ns = UINT64_MAX;  // it lies in our own buffer
}

void java_sites_ask_for_look(struct java_sites *sites, struct jvm *jvm) {
    struct pm_java_request request = {.jvm = jvm->number, .subject = PM_JAVA_PRESENT};
    if (!jvm->is_asked)
        buffer_add(&sites->requests, &request, sizeof request);
    jvm->is_asked = true;
}

size_t java_sites_take_requests(struct java_sites *sites, struct pm_java_request *to, size_t room) {
    size_t count = sites->requests.size / sizeof *to;
    if (count > room)
        count = room;
    sites->requests.size -= count * sizeof *to;
    if (count)
        memcpy(to, sites->requests.bytes + sites->requests.size, count * sizeof *to);
    return count;
}

void java_sites_tell_look(struct java_sites *sites, uint32_t number,
                          const struct pm_java_look *look) {
    struct jvm *jvm = &sites->jvms[number % PM_MOST_JVMS];
    if (jvm->number != number)
        *jvm = (struct jvm){.number = number};
    jvm->is_asked = false;
    if (look->shortfall) {
        jvm->failure = look->shortfall < PM_SHORTFALLS ? look->shortfall : PM_HALF_BUILT;
        jvm->failed_until_ns = look->time_ns;
        return;
    }
    if (look->epoch != jvm->look.epoch) {
        jvm->lasted_ns[jvm->generation++ % RECALLED_EPOCHS] = jvm->look.time_ns;
        jvm->calm_ns = look->time_ns;
    }
    jvm->look = *look;
}

static bool is_sound(const struct pm_java_site *site) {
    const uint8_t registers[] = {site->other_return_register, site->return_register,
                                 site->sender_register,       site->method_register,
                                 site->bytecode_register,     site->base_register};
    for (size_t i = 0; i < sizeof registers; i++)
        if (registers[i] >= PC && registers[i] != PM_NO_REGISTER)
            return false;
    return site->step < PM_JAVA_STEPS && site->shortfall < PM_SHORTFALLS && site->frame_bytes >= 0;
}

// Returns the size of the answer that some bytes begin with, or 0 if it is none.
static size_t size_of_answer(const uint8_t *bytes, size_t size) {
    struct pm_java_site site;
    if (size < sizeof site)
        return 0;
    memcpy(&site, bytes, sizeof site);
    size_t own = sizeof site + site.count * sizeof(struct pm_java_frame);
    return own <= size && is_sound(&site) ? own : 0;
}

void java_sites_tell(struct java_sites *sites, const struct pm_java_request *requests, size_t count,
                     const uint8_t *answers, size_t size) {
    static const struct pm_java_site malformed = {
        .until_ns = UINT64_MAX, .step = PM_JAVA_UNKNOWN, .shortfall = PM_HALF_BUILT};
    if (sites->keys.count > MOST_KEYS || sites->answers.size > MOST_ANSWER_BYTES ||
        sites->keys.failed || sites->places.failed || sites->answers.failed)
        java_sites_forget(sites);
    for (size_t i = 0, at = 0; i < count; i++) {
        size_t own = at < size ? size_of_answer(answers + at, size - at) : 0;
        uint32_t *place = place_of(sites, requests[i]), start = (uint32_t)sites->answers.size;
        if (own)
            buffer_add(&sites->answers, answers + at, own);
        else
            buffer_add(&sites->answers, &malformed, sizeof malformed);
        at = own ? at + own : size;
        if (place)
            *place = sites->answers.failed ? 0 : start + 1;
    }
}

void java_sites_forget(struct java_sites *sites) {
    intern_deinit(&sites->keys);
    buffer_deinit(&sites->places);
    buffer_deinit(&sites->answers);
}

void java_sites_deinit(struct java_sites *sites) {
    java_sites_forget(sites);
    buffer_deinit(&sites->requests);
}
