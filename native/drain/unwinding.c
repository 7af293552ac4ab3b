// Passes mappings, rules and JVMs' sites from Python to the unwinder, under the drain's lock.
#include "drain/state.h"

void pm_drain_unwind(struct pm_drain *drain, int asking_fd, int pressure_fd, bool walks) {
    pthread_mutex_lock(&drain->lock);
    drain->asking_fd = asking_fd;
    drain->pressure_fd = pressure_fd;
    if (walks)
        unwinder_start(&drain->sink.unwinder);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_lay_code(struct pm_drain *drain, uint32_t pid, uint64_t time_ns,
                       const struct pm_code *code, size_t count, bool is_whole) {
    pthread_mutex_lock(&drain->lock);
    code_maps_lay(&drain->sink.unwinder.maps, pid, time_ns, code, count, is_whole);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_forget_code(struct pm_drain *drain, uint32_t pid, uint64_t time_ns) {
    pthread_mutex_lock(&drain->lock);
    code_maps_forget(&drain->sink.unwinder.maps, pid, time_ns);
    pthread_mutex_unlock(&drain->lock);
}

size_t pm_drain_take_unknown_pids(struct pm_drain *drain, uint32_t *to, size_t room) {
    pthread_mutex_lock(&drain->lock);
    size_t count = code_maps_take_unknown_pids(&drain->sink.unwinder.maps, to, room);
    pthread_mutex_unlock(&drain->lock);
    return count;
}

size_t pm_drain_take_requests(struct pm_drain *drain, struct pm_rule_request *to, size_t room) {
    struct unwinder *unwinder = &drain->sink.unwinder;
    size_t count = 0;
    for (bool has_advanced = true; has_advanced && !count;) {
        pthread_mutex_lock(&drain->lock);
        has_advanced = unwinder_retry(unwinder);
        sink_take_unwound(&drain->sink, 0);
        if (!unwinder->first)
            pthread_cond_broadcast(&drain->unwound);
        count = rule_cache_take_requests(&unwinder->cache, to, room);
        pthread_mutex_unlock(&drain->lock);
    }
    return count;
}

void pm_drain_tell_binary(struct pm_drain *drain, const struct pm_rule_request *request,
                          uint32_t binary) {
    pthread_mutex_lock(&drain->lock);
    rule_cache_tell_binary(&drain->sink.unwinder.cache, request, binary);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_tell_rules(struct pm_drain *drain, const struct pm_rule_request *requests,
                         size_t count, const uint8_t *rules, size_t size) {
    pthread_mutex_lock(&drain->lock);
    rule_cache_tell_rules(&drain->sink.unwinder.cache, requests, count, rules, size);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_forget_rules(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    rule_cache_deinit(&drain->sink.unwinder.cache);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_read_java(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    drain->sink.unwinder.java.sites.is_on = true;
    pthread_mutex_unlock(&drain->lock);
}

size_t pm_drain_take_java_requests(struct pm_drain *drain, struct pm_java_request *to,
                                   size_t room) {
    pthread_mutex_lock(&drain->lock);
    size_t count = java_sites_take_requests(&drain->sink.unwinder.java.sites, to, room);
    pthread_mutex_unlock(&drain->lock);
    return count;
}

void pm_drain_tell_java_look(struct pm_drain *drain, uint32_t jvm, const struct pm_java_look *look,
                             const uint8_t *descriptions, size_t size) {
    struct sink *sink = &drain->sink;
    pthread_mutex_lock(&drain->lock);
    sink->counts.malformed += !java_tell_look(&sink->unwinder.java, jvm, look, descriptions, size);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_tell_java_sites(struct pm_drain *drain, const struct pm_java_request *requests,
                              size_t count, const uint8_t *answers, size_t size) {
    pthread_mutex_lock(&drain->lock);
    java_sites_tell(&drain->sink.unwinder.java.sites, requests, count, answers, size);
    pthread_mutex_unlock(&drain->lock);
}
