#include "drain/block_writer.h"

#include <errno.h>
#include <malloc.h>
#include <sched.h>
#include <sys/eventfd.h>

#include "drain/api.h"
#include "format/journal.h"

#define NO_GAP UINT64_MAX
#define LARGE_BACKLOG_BYTES (4 << 20)

struct queued_block {
    struct write_job job;
    enum block_target target;
    struct pm_block block;
    struct record_counts counts;
    size_t size;
    uint8_t plain[];
};

void block_writer_init(struct block_writer *writer, int stored_fd) {
    *writer = (struct block_writer){
        .stored_fd = stored_fd,
        .job_done = PTHREAD_COND_INITIALIZER,
        .report.unwritten_ns = NO_GAP,
        .draft.unwritten_ns = NO_GAP,
        .files = {{.fd = -1}, {.fd = -1}, {.fd = -1}},
    };
    lock_init(&writer->lock);
    sem_init(&writer->wakeup, 0, 0);
}

void block_writer_deinit(struct block_writer *writer) {
    while (writer->first) {
        struct write_job *job = writer->first;
        writer->first = job->next;
        free(job);
    }
    for (int i = 0; i < FILE_COUNT; i++)
        block_file_deinit(&writer->files[i]);
    sem_destroy(&writer->wakeup);
}

// ---- Writing, with no lock held ----

static bool append(struct block_writer *writer, enum block_target target,
                   const struct pm_block *block, const struct buffer *plain) {
    int error = block_file_append(&writer->files[target], block, plain);
    if (error)
        writer->draft.error = -error;
    writer->draft.file_bytes[target] = writer->files[target].size;
    return !error;
}

// Writes a PM_OVERFLOW for the journal blocks that have failed. The blocks behind them in the queue
// were finished before the failure, and cannot tell of it. Returns whether no gap is left untold.
static bool write_gap(struct block_writer *writer) {
    if (writer->draft.unwritten_ns == NO_GAP)
        return true;
    struct journal journal = {0};
    struct buffer plain = {0};
    journal_add_overflow(&journal, writer->draft.unwritten_ns, writer->gap_until_ns);
    struct pm_block block = journal.block;
    journal_finish(&journal, &plain);
    bool is_written = append(writer, JOURNAL_FILE, &block, &plain);
    if (is_written)
        writer->draft.unwritten_ns = NO_GAP;
    journal_deinit(&journal);
    buffer_deinit(&plain);
    return is_written;
}

static void write_block(struct block_writer *writer, struct queued_block *queued) {
    struct write_report *draft = &writer->draft;
    struct buffer plain = {.bytes = queued->plain, .size = queued->size};
    bool is_journal = queued->target == JOURNAL_FILE;
    bool may_write = !is_journal || write_gap(writer);
    if (may_write && append(writer, queued->target, &queued->block, &plain)) {
        record_counts_add(&draft->written, queued->counts);
        return;
    }
    record_counts_add(&draft->failed, queued->counts);
    if (is_journal) {
        draft->journal_failures++;
        if (queued->block.first_ns < draft->unwritten_ns)
            draft->unwritten_ns = queued->block.first_ns;
        writer->gap_until_ns = now_ns();
    }
}

static void pass_barrier(struct block_writer *writer, struct write_barrier *barrier) {
    write_gap(writer);
    barrier->report = writer->draft;
    if (barrier->fds[JOURNAL_FILE] < 0)
        return;
    for (int i = 0; i < FILE_COUNT; i++) {
        writer->files[i].fd = barrier->fds[i];
        writer->files[i].size = 0;
        writer->draft.file_bytes[i] = 0;
    }
    writer->draft.error = 0;
}

// ---- The queue. The caller holds the lock. ----

static void push(struct block_writer *writer, struct write_job *job) {
    job->next = NULL;
    if (writer->first)
        writer->last->next = job;
    else
        writer->first = job;
    writer->last = job;
}

static struct queued_block *as_block(struct write_job *job) {
    return job && !job->is_barrier ? (struct queued_block *)job : NULL;
}

static bool has_free_job(const struct block_writer *writer) {
    return writer->first && !writer->is_writing;
}

static void wake(struct block_writer *writer) {
    if (writer->is_asleep)
        sem_post(&writer->wakeup);
    writer->is_asleep = false;
}

// Does the job at the head of the queue, and lets go of the lock meanwhile.
static void do_first_job(struct block_writer *writer) {
    struct write_job *job = writer->first;
    struct queued_block *queued = as_block(job);
    writer->is_writing = true;
    pthread_mutex_unlock(&writer->lock);

    heartbeat_busy(&writer->heartbeat);
    if (queued)
        write_block(writer, queued);
    else
        pass_barrier(writer, (struct write_barrier *)job);
    heartbeat_idle(&writer->heartbeat);

    pthread_mutex_lock(&writer->lock);
    writer->is_writing = false;
    writer->report = writer->draft;
    writer->first = job->next;
    pthread_cond_broadcast(&writer->job_done);
    if (!queued) {
        ((struct write_barrier *)job)->is_passed = true;
        return;
    }
    writer->queued_bytes -= sizeof *queued + queued->size;
    bool was_backlog = !writer->queued_bytes && writer->peak_bytes > LARGE_BACKLOG_BYTES;
    if (!writer->queued_bytes)
        writer->peak_bytes = 0;
    // A block of samples follows its journal block at once, and one wake-up serves both.
    const struct queued_block *next = as_block(writer->first);
    bool has_samples_next = next && (next->target == SAMPLE_FILE || next->target == WAIT_FILE);
    pthread_mutex_unlock(&writer->lock);

    if (!has_samples_next && queued->target != STACK_FILE)
        eventfd_write(writer->stored_fd, 1);
    free(queued);
    if (was_backlog)
        malloc_trim(0);
    // The drain has the writer's real-time priority, so it cannot preempt a long catching up.
    if (next && !has_samples_next)
        sched_yield();
    pthread_mutex_lock(&writer->lock);
}

// ---- The calls ----

int block_writer_add(struct block_writer *writer, enum block_target target,
                     const struct pm_block *block, const struct buffer *plain,
                     struct record_counts counts) {
    size_t bytes = sizeof(struct queued_block) + plain->size;
    struct queued_block *queued = plain->failed ? NULL : malloc(bytes);
    if (!queued)
        return -ENOMEM;
    *queued = (struct queued_block){
        .target = target,
        .block = *block,
        .counts = counts,
        .size = plain->size,
    };
    memcpy(queued->plain, plain->bytes, plain->size);

    pthread_mutex_lock(&writer->lock);
    bool fits = writer->queued_bytes + bytes <= PM_MAX_QUEUED_BYTES;
    if (fits) {
        push(writer, &queued->job);
        writer->queued_bytes += bytes;
        if (writer->queued_bytes > writer->peak_bytes)
            writer->peak_bytes = writer->queued_bytes;
    }
    pthread_mutex_unlock(&writer->lock);
    if (fits)
        return 0;
    free(queued);
    return -ENOBUFS;
}

void block_writer_wake(struct block_writer *writer) {
    pthread_mutex_lock(&writer->lock);
    if (has_free_job(writer))
        wake(writer);
    pthread_mutex_unlock(&writer->lock);
}

void block_writer_add_barrier(struct block_writer *writer, struct write_barrier *barrier) {
    barrier->job.is_barrier = true;
    barrier->is_passed = false;
    pthread_mutex_lock(&writer->lock);
    push(writer, &barrier->job);
    pthread_mutex_unlock(&writer->lock);
}

void block_writer_wait(struct block_writer *writer, struct write_barrier *barrier) {
    pthread_mutex_lock(&writer->lock);
    while (!barrier->is_passed) {
        if (has_free_job(writer))
            do_first_job(writer);
        else
            pthread_cond_wait(&writer->job_done, &writer->lock);
    }
    if (has_free_job(writer))
        wake(writer);  // for what was queued while this thread wrote
    pthread_mutex_unlock(&writer->lock);
}

struct write_report block_writer_report(struct block_writer *writer) {
    pthread_mutex_lock(&writer->lock);
    struct write_report report = writer->report;
    for (struct write_job *job = writer->first; job; job = job->next) {
        const struct queued_block *queued = as_block(job);
        if (!queued || queued->target != JOURNAL_FILE)
            continue;
        if (queued->block.first_ns < report.unwritten_ns)
            report.unwritten_ns = queued->block.first_ns;
        break;
    }
    pthread_mutex_unlock(&writer->lock);
    return report;
}

void block_writer_run(struct block_writer *writer) {
    pthread_mutex_lock(&writer->lock);
    while (!writer->is_stopping) {
        if (has_free_job(writer)) {
            do_first_job(writer);
            continue;
        }
        writer->is_asleep = true;
        pthread_mutex_unlock(&writer->lock);
        while (sem_wait(&writer->wakeup) && errno == EINTR)
            continue;
        pthread_mutex_lock(&writer->lock);
    }
    pthread_mutex_unlock(&writer->lock);
}

void block_writer_stop(struct block_writer *writer) {
    pthread_mutex_lock(&writer->lock);
    writer->is_stopping = true;
    wake(writer);
    pthread_mutex_unlock(&writer->lock);
}
