// Remembers the pages that data samples fall in most often, and lately. All zeros is an empty one.
#pragma once

#include "drain/api.h"
#include "format/api.h"

struct hot_pages {
    struct pm_hot_page *slots;  // PM_HOT_PAGES of them, from the first sample on
};

void hot_pages_add(struct hot_pages *pages, const struct pm_sample *sample);
size_t hot_pages_read(struct hot_pages *pages, struct pm_hot_page *to);
void hot_pages_deinit(struct hot_pages *pages);
