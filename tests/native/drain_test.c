// What the drain makes of the records in its rings. Built with ASan and UBSan.
// Usage: drain_test CASE
#include "fake_rings.h"
#include "query/api.h"

static void wrapped_samples_come_out_whole_and_in_order(void) {
    for (uint64_t time = 1; time <= 200000; time++)
        for (int ring = (int)(random_word() % MAP_RING); !publish_sample(ring, 7, time);)
            flush();
    flush();
    expect_samples(200000);
}

#define DATA_FIELDS (PM_CALL_CHAIN | PM_DATA | PM_PHYSICAL | PM_PAGE_SIZE | PM_COST)

static struct pm_sample data_sample(uint64_t time) {
    uint64_t address =
        time % 5 ? 0x7f0000000000 + time * 0x9e37 % (0x10000ull * getpagesize()) : 0x10008;
    return (struct pm_sample){.address = address,
                              .physical = time % 7 ? (time * 77 + 1) << 12 | address % 4096 : 0,
                              .latency = time % 300,
                              .data_source = time << 20,
                              .page_bits = time % 3 ? 12 : 21};
}

static bool publish_data_sample(uint64_t time) {
    struct pm_sample s = data_sample(time);
    uint64_t words[16] = {0, 9, 0x400000, 4 | 4ull << 32, time, s.address, 1, 0x400000};
    uint64_t *at = words + 8;
    if ((*at++ = time % 2))
        *at++ = 0x7ffc0000;  // the registers, if it has any
    *at++ = s.latency;
    *at++ = s.data_source;
    *at++ = s.physical;
    *at++ = 1ull << s.page_bits;
    return publish(0, PERF_RECORD_SAMPLE, PERF_RECORD_MISC_USER, words, (size_t)(at - words));
}

static void data_samples_come_out_whole_among_the_others(void) {
    assert(!pm_drain_add_event(drain, 9, 1, 5, DATA_FIELDS, 0));
    for (uint64_t time = 1; time <= 90000; time++)
        while (!(time % 11 ? publish_data_sample(time) : publish_sample(1, 7, time)))
            flush();
    flush();
    struct buffer plain = {0};
    uint64_t time = 0, data_samples = 0;
    for (off_t offset = 0; next_block(samples_fd, &offset, &plain);) {
        struct pm_samples *samples = pm_samples_open(plain.bytes, plain.size);
        struct pm_samples *again = pm_samples_open(plain.bytes, plain.size);
        for (struct pm_sample s; pm_samples_next(samples, &s);) {
            assert(s.time_ns == ++time && s.is_data == (time % 11 != 0));
            if (!s.is_data)
                continue;
            struct pm_sample sent = data_sample(time);
            struct pm_data_sample data_sample;
            assert(s.address == sent.address && s.physical == sent.physical &&
                   s.page_bits == sent.page_bits);
            assert(s.latency == sent.latency && s.data_source == sent.data_source && s.period == 5);
            data_samples += pm_samples_read_data(again, &data_sample, 1);
            assert(data_sample.time_ns == time && data_sample.address == s.address &&
                   data_sample.physical == s.physical);
        }
        pm_samples_free(samples);
        pm_samples_free(again);
    }
    assert(time == 90000 && data_samples == progress.data_samples &&
           data_samples == time - time / 11);
    buffer_deinit(&plain);

    // One page in a flood of others has had a fifth of the samples.
    static struct pm_hot_page pages[PM_HOT_PAGES];
    size_t count = pm_drain_hot_pages(drain, pages);
    size_t hot = 0;
    for (size_t i = 0; i < count; i++)
        hot += pages[i].address == 0x10000 && pages[i].count > 16000;
    assert(count == PM_HOT_PAGES && hot == 1);
}

static void a_running_drain_keeps_up_with_the_kernel(void) {
    pthread_t thread = start(run_drain);
    for (uint64_t time = 1; time <= 100000; time++)
        while (!publish_sample(0, 7, time))
            sched_yield();
    pm_drain_stop(drain);
    pthread_join(thread, NULL);
    flush();
    expect_samples(100000);
}

static void a_record_from_the_future_waits(void) {
    assert(publish_sample(0, 7, 1) && publish_sample(1, 7, UINT64_MAX / 2));
    flush();
    expect_samples(1);
    assert(!rings[1]->data_tail);
}

static const char *path_for(uint64_t time) {
    return &"/a/path/whose/length/varies/with/the/time.so"[time % 40];
}

static void check_mmap(const struct pm_entry *e, const char *text, size_t size) {
    assert(e->pid == 5 && e->tid == 6 && e->flags == (PROT_READ | PROT_EXEC | PM_MMAP_SHARED));
    assert(e->values[0] == 0x1000 * e->time_ns && e->values[1] == e->values[0] + 0x2000 &&
           e->values[2] == 0x3000);
    assert(e->values[3] == 42 && e->values[4] == (9ull << 32 | 8 << 20 | 1));
    assert(size == strlen(path_for(e->time_ns)) && !memcmp(text, path_for(e->time_ns), size));
}

static void wrapped_mappings_keep_their_paths(void) {
    for (uint64_t time = 1; time <= 20000; time++) {
        assert(publish_mmap(time, path_for(time)));
        if (time % 100 == 0)
            flush();
    }
    assert(each_entry(PM_MMAP, check_mmap) == 20000 && progress.map_events == 20000);
    assert(!each_entry(PM_OVERFLOW, NULL) && progress.lost_notices);  // nobody took the notices
}

static void losses_are_counted_and_journalled(void) {
    for (uint64_t time = 1; publish_mmap(time, "/full");)
        time++;
    flush();
    assert(each_entry(PM_OVERFLOW, NULL) && progress.overflows == 1);
    assert(publish(MAP_RING, PERF_RECORD_LOST, 0, (uint64_t[]){0, 7, 11, 0, 1, 7}, 6));
    assert(publish(0, PERF_RECORD_LOST, 0, (uint64_t[]){0, 7, 13, 0, 1, 7}, 6));
    assert(publish(0, PERF_RECORD_THROTTLE, 0, (uint64_t[]){0, 1, 7, 7, 0, 1, 7}, 7));
    assert(publish_sample(0, 99, 1));  // of no known event
    flush();
    assert(progress.lost_map_events == 11 && progress.lost_samples == 13);
    assert(progress.throttles == 1 && progress.malformed == 1);
}

static void a_guests_samples_are_counted_and_left_out(void) {
    for (uint16_t mode = PERF_RECORD_MISC_HYPERVISOR; mode <= PERF_RECORD_MISC_GUEST_USER; mode++)
        assert(publish(0, PERF_RECORD_SAMPLE, mode,
                       (uint64_t[]){0, 7, 0xffffffff81000000, 4 | 4ull << 32, 1, 1, 0}, 7));
    flush();
    assert(progress.skipped == 3 && !progress.samples);
}

static void a_failed_write_is_counted(void) {
    int full = open("/dev/full", O_WRONLY);
    pm_drain_flush(drain, &(struct pm_files){full, full, -1, -1}, &progress);
    assert(publish_sample(0, 7, 1) && publish_mmap(2, "/lib"));
    flush();
    assert(progress.unstored == 2 && progress.error && !progress.samples && !progress.sample_bytes);
    pm_drain_flush(drain, &(struct pm_files){samples_fd, journal_fd, -1, -1}, &progress);
    flush();
    assert(each_entry(PM_OVERFLOW, NULL) == 1);
}

static void a_thread_with_two_sets_of_events_is_sampled_once(void) {
    assert(!pm_drain_add_event(drain, 8, 0, 0, PM_CALL_CHAIN, 1));
    for (uint64_t time = 1; time <= 100; time++) {
        assert(publish_sample(0, 8, time));
        assert(publish_sample(0, 7, time));
    }
    flush();
    expect_samples(100);
}

static void a_thread_with_two_sets_of_events_has_each_map_event_kept_once(void) {
    for (uint64_t time = 1; time <= 100; time++)
        for (uint64_t id = 7; id <= 8; id++)
            assert(publish(MAP_RING, PERF_RECORD_EXIT, 0, (uint64_t[]){0, 5, 6, time, 0, time, id},
                           7));
    flush();
    assert(each_entry(PM_EXIT, NULL) == 100);
}

static void births_are_told_once_and_only_while_watched(void) {
    uint64_t fork_of_21_by_20[] = {0, 5ull | 5ull << 32, 21ull | 20ull << 32, 1, 0, 1, 7};
    assert(!pm_drain_watch_births(drain, true) &&
           publish(MAP_RING, PERF_RECORD_FORK, 0, fork_of_21_by_20, 7));
    flush();
    assert(pm_drain_take_births(drain, 21) == PM_WAS_BORN && !pm_drain_take_births(drain, 21));
    assert(pm_drain_take_births(drain, 20) == PM_GAVE_BIRTH &&
           !pm_drain_take_births(drain, UINT32_MAX));
    assert(!pm_drain_watch_births(drain, false) &&
           publish(MAP_RING, PERF_RECORD_FORK, 0, fork_of_21_by_20, 7));
    flush();
    assert(!pm_drain_take_births(drain, 21));
}

static void garbage_in_a_ring_harms_nothing(void) {
    static const uint32_t types[] = {
        PERF_RECORD_SAMPLE, PERF_RECORD_MMAP2, PERF_RECORD_COMM,         PERF_RECORD_FORK,
        PERF_RECORD_EXIT,   PERF_RECORD_LOST,  PERF_RECORD_LOST_SAMPLES, 77};
    assert(!pm_drain_add_event(drain, 8, 1, 0, DATA_FIELDS, 0));
    assert(!pm_drain_add_event(drain, 9, 2, 1, PM_CALL_CHAIN | PM_STACK, 0));
    for (int turn = 0; turn < 200000; turn++) {
        uint64_t words[40];
        size_t count = 1 + random_word() % 40;
        for (size_t i = 0; i < count; i++)
            words[i] = random_word() >> (random_word() % 3 ? 59 : 0);
        if (count > 4) {  // a known event, and a time that has come
            words[1] = 7 + turn % 3;
            words[4] %= 1000;
        }
        if (count > 2)
            words[count - 2] %= 1000;
        int ring = (int)(random_word() % RINGS);
        if (!publish(ring, types[random_word() % 8], (uint16_t)random_word(), words, count) ||
            turn % 50 == 0)
            flush();
        if (turn % 5000 == 0) {
            rings[ring]->data_head += 8 * (random_word() % 20000);
            flush();
        }
    }
    flush();
    assert(progress.malformed && progress.samples && progress.map_events);
}

// Every key is cut in two, and every sample must be in some total.
static void stack(struct pm_samples *samples) {
    static struct pm_span spans[1024];
    static uint32_t labels[2048], bounds[2048];
    for (uint32_t i = 0; !spans[0].end && i < 2048; i++) {
        bounds[i] = i;
        labels[i] = i % 7 | (i % 3 ? 0 : PM_UNLESS_OUTERMOST);
    }
    for (int i = 1023; !spans[0].end; i--)
        spans[i].end = 1;
    struct pm_call_tree *builder = pm_call_tree_new(UINT32_MAX, false);
    assert(!pm_call_tree_add(builder, samples, 0, UINT64_MAX, true));
    assert(!pm_call_tree_cut_threads(builder, spans, &(uint64_t){30}) &&
           !pm_call_tree_label_threads(builder, labels));
    assert(!pm_call_tree_cut_sites(builder, spans, &(uint64_t){20}) &&
           !pm_call_tree_label_sites(builder, bounds, labels));
    size_t size, count = 0;
    const struct pm_total *totals = pm_call_tree_view(builder, PM_TOTALS, &size);
    for (size_t i = 0; i < size / sizeof *totals; i++)
        count += totals[i].count;
    pm_call_tree_view(builder, PM_STACKED, &size);
    assert(count == size / sizeof(struct pm_stacked));
    pm_call_tree_free(builder);
}

static void a_damaged_block_of_samples_harms_nothing(void) {
    assert(!pm_drain_add_event(drain, 9, 1, 5, DATA_FIELDS, 0));
    for (uint64_t time = 1; time <= 60; time++)
        assert(time % 2 ? publish_sample(0, 7, time) : publish_data_sample(time));
    flush();
    struct buffer plain = {0};
    assert(next_block(samples_fd, &(off_t){0}, &plain));
    int opened = 0, refused = 0;
    for (int turn = 0; turn < 30000 / SLOWNESS; turn++) {
        size_t size = turn % 4 ? plain.size : random_word() % plain.size;
        uint8_t *copy = memcpy(malloc(size + 1), plain.bytes, size);
        for (int i = 0; i < 3 && size; i++)
            copy[random_word() % size] = (uint8_t)random_word();
        struct pm_samples *samples = pm_samples_open(copy, size);
        if (samples)
            stack(samples);
        *(samples ? &opened : &refused) += 1;
        pm_samples_free(samples);
        free(copy);
    }
    assert(opened && refused);
    buffer_deinit(&plain);
}

// Returns the sites of one user sample of pid 4 with these callers, leaf first.
static size_t sites_of(const uint64_t *callers, size_t depth, struct pm_site *to) {
    int fd = memfd_create("samples", 0);
    struct pm_sample_store *store = pm_sample_store_new(fd);
    assert(!pm_sample_store_add(store, 1, 4, 4, 0, 0, 1, false, 0x1000, (const char *)callers,
                                (uint32_t)depth, NULL));
    assert(!pm_sample_store_flush(store));
    pm_sample_store_free(store);
    struct buffer plain = {0};
    assert(next_block(fd, &(off_t){0}, &plain));
    struct pm_samples *samples = pm_samples_open(plain.bytes, plain.size);
    struct pm_call_tree *tree = pm_call_tree_new(UINT32_MAX, false);
    assert(!pm_call_tree_add(tree, samples, 0, UINT64_MAX, true));
    assert(!pm_call_tree_cut_threads(tree, &(struct pm_span){0}, NULL));
    assert(!pm_call_tree_label_threads(tree, &(uint32_t){0}));
    size_t size;
    const void *sites = pm_call_tree_view(tree, PM_SITES, &size);
    memcpy(to, sites, size);
    pm_call_tree_free(tree);
    pm_samples_free(samples);
    buffer_deinit(&plain);
    return size / sizeof *to;
}

static void addresses_after_an_unknown_marker_are_not_taken_for_the_kernels(void) {
    struct pm_site sites[8];
    uint64_t callers[] = {0x2001, PERF_CONTEXT_GUEST_USER, 0x3001, PM_CONTEXT_USER, 0x4000};
    assert(sites_of(callers, 3, sites) == 3);
    assert(sites[1].address == 0x2000 && sites[2].address == (uint64_t)PM_ENDS_UNKNOWN);
    assert(sites_of(callers, 5, sites) == 3);
    assert(sites[2].address == 0x4000 && sites[2].pid == 4 && sites[2].kind == PM_USER_SITE);

    callers[1] = PM_CONTEXT_KERNEL;
    assert(sites_of(callers, 3, sites) == 3 && sites[2].kind == PM_KERNEL_SITE);
}

// FNV-1a.
static uint64_t digest(uint64_t hash, const void *bytes, size_t size) {
    for (const uint8_t *at = bytes; size--; at++)
        hash = (hash ^ *at) * 0x100000001b3;
    return hash;
}

static uint64_t journal_digest;

static void digest_entry(const struct pm_entry *entry, const char *text, size_t size) {
    journal_digest = digest(digest(journal_digest, entry, sizeof *entry), text, size);
}

// The digests are of format 1.
static void every_machine_stores_the_same_bytes(void) {
    assert(!pm_drain_add_event(drain, 9, 1, 5, DATA_FIELDS, 0));
    for (uint64_t time = 1; time <= 200; time++)
        assert((time % 2 ? publish_sample(1, 7, time) : publish_data_sample(time)) &&
               publish_mmap(time, path_for(time)));
    flush();
    struct buffer plain = {0};
    assert(next_block(samples_fd, &(off_t){0}, &plain) && each_entry(PM_MMAP, digest_entry) == 200);
    assert(digest(0, plain.bytes, plain.size) == 0x165c06d814d83465 &&
           journal_digest == 0x5c14023dffea4b3a);
    buffer_deinit(&plain);
}

MAIN(set_up(), pm_drain_free(drain), CASE(wrapped_samples_come_out_whole_and_in_order),
     CASE(data_samples_come_out_whole_among_the_others),
     CASE(a_running_drain_keeps_up_with_the_kernel), CASE(a_record_from_the_future_waits),
     CASE(wrapped_mappings_keep_their_paths), CASE(losses_are_counted_and_journalled),
     CASE(a_guests_samples_are_counted_and_left_out), CASE(a_failed_write_is_counted),
     CASE(a_thread_with_two_sets_of_events_is_sampled_once),
     CASE(a_thread_with_two_sets_of_events_has_each_map_event_kept_once),
     CASE(births_are_told_once_and_only_while_watched), CASE(garbage_in_a_ring_harms_nothing),
     CASE(a_damaged_block_of_samples_harms_nothing),
     CASE(addresses_after_an_unknown_marker_are_not_taken_for_the_kernels),
     CASE(every_machine_stores_the_same_bytes))
