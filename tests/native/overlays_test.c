// The probe's reports of files on overlays, and the MMAP2 records that they correct.
// Usage: overlays_test CASE
#include "perf/overlays.h"

#include <assert.h>

#include "cases.h"

#define START 0x7000
#define LAYER "/bin/app"

static struct overlays overlays;

static void expect(uint32_t tid, uint16_t flags, const char *names, size_t size) {
    struct pm_entry entry = {.kind = PM_OVERLAID, .flags = flags, .tid = tid};
    entry.values[PM_START] = START;
    entry.values[PM_MMAP_INODE] = 100 + tid;
    overlays_expect(&overlays, &(struct map_event){entry, names, size, false});
}

static struct map_event corrected(uint32_t tid, uint64_t start) {
    struct map_event event = {{.kind = PM_MMAP, .tid = tid}, LAYER, strlen(LAYER), false};
    event.entry.values[PM_START] = start;
    overlays_correct(&overlays, &event);
    return event;
}

static bool is(struct map_event event, uint64_t inode, const char *path) {
    return event.entry.values[PM_MMAP_INODE] == inode && event.text_size == strlen(path) &&
           !memcmp(event.text, path, event.text_size);
}

static void each_threads_next_mapping_is_corrected_and_no_later_one(void) {
    expect(1, 0, "app\0bin\0mnt", 12);
    expect(2, PM_OVERLAID_DELETED, "app", 4);
    assert(is(corrected(3, START), 0, LAYER));
    assert(is(corrected(2, START), 102, "/app (deleted)"));
    assert(is(corrected(1, START), 101, "/mnt/bin/app"));
    assert(is(corrected(1, START), 0, LAYER));
}

static void a_report_whose_mapping_was_lost_corrects_no_other(void) {
    expect(1, 0, "app", 4);
    assert(is(corrected(1, 2 * START), 0, LAYER) && is(corrected(1, START), 0, LAYER));
}

static void with_no_names_the_layers_path_stays(void) {
    expect(1, PM_OVERLAID_DELETED, "", 0);
    assert(is(corrected(1, START), 101, LAYER));
}

static void any_bytes_give_a_path_of_their_size_or_none(void) {
    static char names[5000];
    for (int i = 0; i < 2000; i++) {
        size_t size = random_word() % sizeof names;
        for (size_t at = 0; at < size; at++)
            names[at] = (char)(random_word() % 4);
        expect(1, 0, names, size);
        struct map_event event = corrected(1, START);
        assert(is(event, 101, LAYER) || (event.text_size == size && !memchr(event.text, 0, size)));
    }
    assert(overlays.waiting.size < 2 * sizeof names);
}

MAIN((void)0, buffer_deinit(&overlays.waiting),
     CASE(each_threads_next_mapping_is_corrected_and_no_later_one),
     CASE(a_report_whose_mapping_was_lost_corrects_no_other),
     CASE(with_no_names_the_layers_path_stays), CASE(any_bytes_give_a_path_of_their_size_or_none))
