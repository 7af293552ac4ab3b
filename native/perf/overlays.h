// Corrects the MMAP2 of a file on an overlay from the probe's report, which comes just ahead of it.
// bpf/unmaps/overlays.h says which kernels need that.
#pragma once

#include "base/buffer.h"
#include "perf/parse.h"

// All zeros is an empty one.
struct overlays {
    struct buffer waiting;  // the reports whose MMAP2 has yet to come
};

// Keeps a PM_OVERLAID.
void overlays_expect(struct overlays *overlays, const struct map_event *report);
// Corrects a PM_MMAP, if it has a report. Its new text lasts until the next call of either.
void overlays_correct(struct overlays *overlays, struct map_event *event);
