// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Reports a new program's arguments. /proc has them too, but not of one that is soon gone.
#pragma once

#include "reports.h"

#define COMMAND_ROOM 1024

struct command {
    struct pm_report report;
    char words[COMMAND_ROOM];
};

BPF_PERCPU_ARRAY(commands, struct command, 1);

static void report_command(void *ctx, u64 mm) {
    u32 first = 0;
    struct command *to = commands.lookup(&first);
    u64 start = word(mm + AT_mm_struct_arg_start);
    u64 whole = word(mm + AT_mm_struct_arg_end) - start;
    u64 size = whole < COMMAND_ROOM ? whole : COMMAND_ROOM - 1;
    // Read back, it is one number to the verifier, whose bound the mask then gives.
    size = word((u64)&size) & COMMAND_ROOM - 1;
    if (!to || bpf_probe_read_user(to->words, size, (void *)start))
        return;
    to->report.kind = PM_COMMAND;
    to->report.flags = size < whole ? PM_COMMAND_CUT : 0;
    to->report.values[2 * PM_TEXT_SIZE] = size;
    reports.perf_submit(ctx, to, sizeof to->report + size);
}
