// Everything that Python may call. build_ffi.py gives cffi the lines that do not start with '#'.
//
// A function that returns int gives a negative errno on failure. An object from a *_new or *_open
// belongs to the caller, who ends it with the matching *_free. Descriptors are only borrowed.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// ---- perf_event_open, bpf, kcmp, file handles and the counter (syscalls.c) ----

enum pm_role {
    PM_ROLE_RING,     // owns a ring and reports nothing
    PM_ROLE_SAMPLES,  // samples, LOST and THROTTLE
    PM_ROLE_MAPS,     // MMAP2, COMM, FORK, EXIT and LOST
    PM_ROLE_PROBE,    // carries the unmap probe's output
    PM_ROLE_WAKEUP,     // likewise, and wakes the drain each time
};

// What an event's samples hold, beyond the thread, the time and the ip.
enum {
    PM_CALL_CHAIN = 1,
    PM_DATA = 2,  // the address that was touched, and the user's stack pointer
    PM_PHYSICAL = 4,
    PM_PAGE_SIZE = 8,
    PM_COST = 16,   // latency, and where the data came from
    PM_MAJOR = 32,  // nothing more, but they are of faults that waited for I/O
    PM_STACK = 64,      // the user's registers, and the top of its stack
    PM_FALLBACK = 128,  // nothing more, but its call chains stand in for unwinding, and must be checked
    PM_SWITCHES = 256,  // nothing more, but the event also tells when its threads get and leave a CPU
};

struct pm_event {
    enum pm_role role;
    uint32_t type;
    uint64_t config[3];
    uint64_t frequency, period;  // one of them is 0
    uint32_t wakeup_bytes, stack_bytes;
    uint16_t fields;
    uint8_t precise;
    bool exclude_user, exclude_kernel, exclude_guest;
    bool inherit, disabled, enable_on_exec, counts_lost;
};

// With `cgroup`, `pid` is a descriptor of the cgroup's directory. `leader_fd` may be -1. Returns a
// descriptor.
int pm_event_open(const struct pm_event *event, int pid, int cpu, bool cgroup, int leader_fd);
int pm_event_redirect(int fd, int ring_fd);
int pm_event_enable(int fd, bool on);
int pm_event_id(int fd, uint64_t *id);
// From then on it writes only the samples for which the BPF program returns non-zero.
int pm_event_filter(int fd, int program_fd);

int pm_bpf_set(int map_fd, uint32_t key, uint32_t value);
int pm_bpf_get(int map_fd, uint32_t key, uint64_t *value);

// 0 if two processes have one address space.
int pm_compare_spaces(int pid, int other_pid);

// Writes the words of a file's handle, and returns how many there are.
enum { PM_HANDLE_WORDS = 32 };
int pm_file_handle(const char *path, uint32_t *words);

// Of the mount that a file was opened through: the unique one, where the kernel has that. 0 if it has none.
uint64_t pm_mount_id(int fd);

int pm_inotify_open(void);
// Returns the watch's number.
int pm_inotify_add(int inotify_fd, const char *path, uint32_t mask);
int pm_inotify_remove(int inotify_fd, int watch);

// Opens the directory of the cgroup with this id, in the hierarchy that `mount_fd` is of.
int pm_cgroup_open(int mount_fd, uint64_t id);

// Reads the CPU's own counter, and returns CLOCK_MONOTONIC at that moment.
uint64_t pm_read_counter(uint64_t *count);

// ---- Blocks (block.c). docs/format.md gives the layouts. ----

struct pm_block {
    uint32_t count, plain_size, stored_size;
    uint64_t first_ns, last_ns;
};

enum { PM_BLOCK_HEADER_SIZE = 36 };

bool pm_block_parse(const uint8_t *header, struct pm_block *block);
// Both return the size written.
int64_t pm_compress(const uint8_t *from, size_t size, uint8_t *to, size_t room);
int64_t pm_decompress(const uint8_t *from, size_t size, uint8_t *to, size_t room);

// ---- The drain (drain.c, drain_loop.c) ----

// The kinds of journal record.
enum { PM_MMAP = 1, PM_FORK, PM_EXIT, PM_COMM, PM_EXEC, PM_SEEN, PM_OVERFLOW, PM_PROCFS,
       // The probe's:
       PM_UNMAPPED, PM_MOVED, PM_DETACHED, PM_IMPLICIT_UNMAP, PM_MAP_FIXED_BEGIN, PM_ADVISED, PM_DUP_MMAP,
       PM_FORKED, PM_EXEC_DONE, PM_SYSCALL_BEGIN, PM_ATTACHING, PM_OBSERVED,
       // The drain's:
       PM_CLOCK };

struct pm_stack_counts {
    uint64_t complete, truncated;
    uint64_t too_deep;  // among the truncated
    uint64_t fallback;  // they were not unwound, or not in time
};

struct pm_progress {
    uint64_t journalled_ns;                // the journal holds every map event up to this time
    uint64_t sample_bytes, journal_bytes;  // the sizes of the present files
    uint64_t samples, map_events;          // stored
    uint64_t news;                         // journal entries so far, but for PM_SEEN
    uint64_t cgroup_migrations;                       // moves between cgroups, of any process
    uint64_t waiting_samples, waiting_map_events;
    uint64_t data_samples, waiting_data_samples;  // among those samples
    uint64_t lost_samples, lost_map_events, overflows, throttles;
    uint64_t malformed, unstored;
    uint64_t unstored_samples;  // among the unstored
    uint64_t lost_notices, lost_generated;  // on each channel
    uint64_t skipped;  // samples of tasks that have no pid here, and loads and stores with no address
    struct pm_stack_counts stacks;
    int error;         // the errno of the latest failed write to the present files
};

struct pm_drain;

// Notices tell of what cannot wait for the tracker, on two channels.
enum {
    PM_FILES,      // executable mappings of files, and forks
    PM_GENERATED,  // other executable mappings; forks and execs; and PM_SEEN, with a sampled address
    PM_CHANNELS
};

// The drain adds to the eventfd `stored_fd` when the files have grown, and to a channel's when it
// has notices. All calls but pm_drain_free may come from any thread.
struct pm_drain *pm_drain_new(int stored_fd, int files_fd, int generated_fd);
void pm_drain_free(struct pm_drain *drain);

// Maps a ring of `size` bytes, a power of two, after the control page.
int pm_drain_add_ring(struct pm_drain *drain, int fd, size_t size, uint32_t cpu, bool samples);
// Says whose samples bear `id`. `period` is 0 where they carry their own. A thread that has events
// from several rounds of attaching is sampled by the latest round's alone. A CPU's own event is of
// PM_NO_ROUND.
enum { PM_NO_ROUND = 255 };
int pm_drain_add_event(struct pm_drain *drain, uint64_t id, uint16_t event, uint64_t period,
                       uint16_t fields, uint8_t round);
// Multiplies the periods of its samples from now on.
void pm_drain_scale_event(struct pm_drain *drain, uint64_t id, double scale);
// Starts measuring the time that the event with PM_SWITCHES does not sample, or with a period of 0 stops.
// It must be stopped while that event is disabled.
void pm_drain_measure_unsampled(struct pm_drain *drain, uint16_t event, uint64_t period_ns);
// Once they are all closed and flushed.
void pm_drain_forget_events(struct pm_drain *drain);

// Starts afresh, or stops, remembering the threads that FORK records name.
int pm_drain_watch_births(struct pm_drain *drain, bool on);
// What they have said of a thread since this was last asked of it.
enum { PM_WAS_BORN = 1, PM_GAVE_BIRTH = 2 };
uint8_t pm_drain_take_births(struct pm_drain *drain, uint32_t tid);

// Stores all that has happened, with a short wait for any rules that are needed. Then, unless
// `journal_fd` is negative, turns to these empty files.
// With no `samples_fd` the journal is for the tracker alone, and everything counts as unstored.
// `progress` is as of the moment before the turn.
void pm_drain_flush(struct pm_drain *drain, int samples_fd, int journal_fd, struct pm_progress *progress);
// If it is dozing, this looks at the rings first.
void pm_drain_progress(struct pm_drain *drain, struct pm_progress *progress);
// Writes nothing more until the next turn.
void pm_drain_halt(struct pm_drain *drain);

// A PM_ROLE_WAKEUP will wake it when a map changes, so it need not keep looking.
void pm_drain_allow_idle(struct pm_drain *drain);
// Drains until pm_drain_stop.
void pm_drain_run(struct pm_drain *drain);
void pm_drain_stop(struct pm_drain *drain);

// Puts a PM_PROCFS into the journal, in order with the kernel's records.
int pm_drain_add_procfs_record(struct pm_drain *drain, const uint8_t *text, size_t size);

// Hands over the notices since the last call, laid out as a journal block. Returns the size. If
// that exceeds `room`, nothing was taken.
size_t pm_drain_take_notices(struct pm_drain *drain, int channel, uint8_t *to, size_t room);
// Brings the notices up to the present, and stores nothing for that.
void pm_drain_glance(struct pm_drain *drain);

// Asks where a process runs: each stretch of its code is noticed when it is sampled, ever more
// seldom unless `steadily`. Another `round`, from 1 to 127, starts over, and 0 stops it.
int pm_drain_spot(struct pm_drain *drain, uint32_t pid, uint8_t round, bool steadily);

struct pm_hot_page {
    uint64_t address, physical;  // as of its latest sample
    uint32_t pid, count;
};

// The pages with the most data samples of late. `to` has room for PM_HOT_PAGES.
enum { PM_HOT_PAGES = 4096 };
size_t pm_drain_hot_pages(struct pm_drain *drain, struct pm_hot_page *to);

// ---- Unwinding (drain_unwinding.c) ----

enum { PM_MAX_RULES = 131072, PM_MAX_WAITING_BYTES = 33554432, PM_MAX_CODE = 8192 };

// From now on it unwinds samples that have PM_STACK. It adds to the eventfd `asking_fd` when it has
// questions, and to `pressure_fd` when it finds a ring of samples half full.
void pm_drain_unwind(struct pm_drain *drain, int asking_fd, int pressure_fd);

// Binaries go by numbers that the caller gives, from PM_FIRST_BINARY up.
enum { PM_UNSOUGHT, PM_NO_FILE, PM_FIRST_BINARY };
enum { PM_VDSO_INODE = 1 };  // on device 0

struct pm_code {
    uint64_t start, end, offset, inode, mapped_ns;
    uint32_t device, binary;
    uint64_t path_crc;  // as in a FileId
};

// Tells of a process's code as of a time that the drain has passed. What it has seen since then stands.
void pm_drain_lay_code(struct pm_drain *drain, uint32_t pid, uint64_t time_ns, const struct pm_code *code, size_t count,
                       bool is_whole);
// Of a process that had ended by that time.
void pm_drain_forget_code(struct pm_drain *drain, uint32_t pid, uint64_t time_ns);
// The pids that were sampled, and of which it needs to be told.
size_t pm_drain_take_unknown_pids(struct pm_drain *drain, uint32_t *to, size_t room);

// With PM_UNSOUGHT it asks which binary the inode `key` held when it was mapped. Otherwise it asks for
// the rule at the site `key` of that binary, or with PM_NO_FILE, of the process whose pid is in `device`.
struct pm_rule_request {
    uint64_t key, mapped_ns;
    uint32_t device, binary;
    uint64_t path_crc;
};

// Goes on with the samples that wait, as far as the answers allow, and gives what it must know next.
size_t pm_drain_take_requests(struct pm_drain *drain, struct pm_rule_request *to, size_t room);
void pm_drain_tell_binary(struct pm_drain *drain, const struct pm_rule_request *request, uint32_t binary);
// `rules` are from pm_elf_rules. A stack ends at a site whose rule is missing or malformed.
void pm_drain_tell_rules(struct pm_drain *drain, const struct pm_rule_request *requests, size_t count, const uint8_t *rules,
                         size_t size);
void pm_drain_forget_rules(struct pm_drain *drain);

// ---- A run of mmaps and munmaps (burst.c) ----

struct pm_mapping {
    uint64_t start, end, offset, born_ns, reported_ns, died_ns;
    int32_t backing;
    uint16_t perms, is_file;
};

// As journal entries give it.
struct pm_backing {
    uint64_t inode, device;
    uint32_t text, is_huge;
};

struct pm_tally {
    uint64_t now_ns, size, verified_ns;
};

enum pm_burst_view {
    PM_ENTRIES,
    PM_TOUCHED,  // ranges, sorted and apart
    PM_BACKINGS,
    // Once it has been played:
    PM_DEATHS,    // for each mapping that was lent, a time or 0
    PM_LASTING,   // mappings. Those that were lent have a `died_ns`
    PM_FLEETING,  // mappings that both began and ended
    PM_REMOVED,   // ranges that have lost older memory
    PM_EXTENTS,   // new memory that lasts: start, end, birth and first address
    PM_CHANGES,   // as they are stored
    PM_BURST_VIEWS
};

struct pm_burst;

// Takes one process's from among these journal entries.
struct pm_burst *pm_burst_new(const uint8_t *entries, size_t count, uint32_t pid);
void pm_burst_free(struct pm_burst *burst);
// Once. `lent` are the mappings in PM_TOUCHED, sorted, and `backings` has a number for each of
// PM_BACKINGS. 0 if it gives up.
int pm_burst_play(struct pm_burst *burst, const struct pm_mapping *lent, size_t count, const int32_t *backings,
                  struct pm_tally *tally);
const void *pm_burst_view(const struct pm_burst *burst, enum pm_burst_view view, size_t *size);

// ---- Reading samples (sample_reader.c) ----

// The last of an unwound sample's callers is one of these.
enum {
    PM_ENDS_AT_ENTRY = -4001,
    PM_ENDS_DEEPER = -4002,    // than the copy of the stack had room for
    PM_ENDS_UNCOPIED = -4003,  // what is needed next is elsewhere, or the kernel could not read it
    PM_ENDS_UNKNOWN = -4004,   // at a frame whose caller cannot be found
    PM_ENDS_FALLBACK = -4005,  // as far as frame pointers could be trusted, since it was not unwound
};

// In the place of a sample's ip. It is no sample: its period is CPU time that its thread's samples lack.
enum { PM_UNSAMPLED = -4010 };

struct pm_sample {
    uint64_t time_ns, period, ip;
    const uint64_t *callers;  // innermost first; PERF_CONTEXT_USER precedes each that was interrupted
    uint32_t depth, pid, tid, cpu;
    uint16_t event;
    bool in_kernel, is_data;
    // The rest is of data samples alone, and is 0 where it is not known.
    bool is_major;
    uint8_t page_bits;
    uint64_t address, physical, latency, data_source;
    uint64_t stack_pointer;  // it is not stored
};

struct pm_samples;

// Reads a block's plain bytes. NULL if they are malformed.
struct pm_samples *pm_samples_open(const uint8_t *plain, size_t size);
void pm_samples_free(struct pm_samples *samples);
// `sample->callers` lasts as long as `samples`.
bool pm_samples_next(struct pm_samples *samples, struct pm_sample *sample);

// A data sample less its stack, in a form that Python can unpack by the thousand.
struct pm_data_sample {
    uint64_t time_ns, address, physical, ip, period;
    uint32_t pid, tid;
    uint16_t event;
    uint8_t page_bits;
    bool in_kernel;
    uint32_t latency;
};

// Reads on, until the block ends or `to` is full.
size_t pm_samples_read_data(struct pm_samples *samples, struct pm_data_sample *to, size_t room);

// ---- Storing samples that come from no ring (sample_store.c) ----

struct pm_sample_store;

// The file is empty. `callers` are as in pm_sample, but need not be aligned.
struct pm_sample_store *pm_sample_store_new(int fd);
void pm_sample_store_free(struct pm_sample_store *store);
int pm_sample_store_add(struct pm_sample_store *store, uint64_t time_ns, uint32_t pid, uint32_t tid, uint32_t cpu,
                        uint16_t event, uint64_t period, bool in_kernel, uint64_t ip, const char *callers,
                        uint32_t depth);
int pm_sample_store_flush(struct pm_sample_store *store);

// ---- Labelled stacks (stacker.c) ----
//
// It works in rounds: clear, add blocks, cut and label the threads, cut and label the sites, read.
// To cut is to give each key its span of `cuts`, which are sorted times. That makes PM_PIECES, the
// stretches between cuts that were sampled. To label is to give each piece a number.

struct pm_thread {
    uint32_t pid, tid, event;
};

// A caller's address is within its call. The kernel's sites have pid 0. A truncated stack has
// PM_ENDS_UNKNOWN for its outermost.
struct pm_site {
    uint64_t address;
    uint32_t pid;
    uint16_t in_kernel, is_caller;
};

struct pm_span {
    uint32_t start, end;
};

struct pm_piece {
    uint64_t time_ns, key;
};

// Nodes are numbered from 1, each after its parent. 0 is the root.
struct pm_node {
    uint32_t parent, label;
};

struct pm_total {
    uint32_t thread, node;
    uint64_t count, period;
};

struct pm_stacked {
    uint64_t time_ns, period, ip, address;
    uint32_t thread, node;
    uint64_t cpu;
};

// PM_LEAVES are totals too, with the label of the leaf for a node.
enum pm_view { PM_THREADS, PM_SITES, PM_PIECES, PM_NODES, PM_TOTALS, PM_LEAVES, PM_STACKED };
// A label that drops a sample or a frame, and a flag for one that drops a frame with no caller.
enum { PM_SKIP = 0x7fffffff, PM_UNLESS_OUTERMOST = 0x40000000 };

struct pm_call_tree;

// It keeps `depth` frames from the leaf.
struct pm_call_tree *pm_call_tree_new(uint32_t depth, bool hides_kernel);
void pm_call_tree_free(struct pm_call_tree *builder);
// PM_NODES stay.
void pm_call_tree_clear(struct pm_call_tree *builder);
// 1 if it has enough for a round.
int pm_call_tree_add(struct pm_call_tree *builder, struct pm_samples *samples, uint64_t since_ns, uint64_t until_ns,
                   bool with_data);
int pm_call_tree_cut_threads(struct pm_call_tree *builder, const struct pm_span *spans, const uint64_t *cuts);
int pm_call_tree_label_threads(struct pm_call_tree *builder, const uint32_t *labels);
int pm_call_tree_cut_sites(struct pm_call_tree *builder, const struct pm_span *spans, const uint64_t *cuts);
int pm_call_tree_label_sites(struct pm_call_tree *builder, const uint32_t *labels);
// An array, and its size in bytes. It lasts until the next call of another kind.
const void *pm_call_tree_view(const struct pm_call_tree *builder, enum pm_view view, size_t *size);

// ---- The figures of a report (shares.c) ----

struct pm_sum {
    uint64_t count, period;
};

struct pm_share {
    struct pm_sum self, total;
};

// In both, what is by node starts with node 1.
void pm_sum_by_node(const struct pm_total *totals, size_t count, const bool *takes_thread, struct pm_sum *sums);
// A node whose row is out of range is in none. Recursion counts once in a row's total.
int pm_shares(const struct pm_node *nodes, uint32_t count, const struct pm_sum *sums, const uint32_t *rows,
              struct pm_share *shares, uint32_t row_count);

// ---- The growth of perf maps (lookout.c) ----

enum { PM_FILE_CLOCK_LAG_NS = 12000000 };  // file times come from a clock that moves once a tick

// Between two times, the file perf-NUMBER.map came to have this size. The first time is 0 for one
// that was there already. Files and folders are known by descriptors, which are the lookout's own.
struct pm_size_observation {
    int fd, folder;
    uint32_t number;
    uint64_t size, mtime_ns, since_ns, seen_ns;
    int64_t born_ns;  // by the file's own clock, which lags; INT64_MAX if it is not known
};

struct pm_map_watcher;

// It adds to the eventfd `observed_fd` when there are marks to take. Each mark's interval opens
// `wake_ns` early, for the part of a wake-up that is in no account.
struct pm_map_watcher *pm_map_watcher_new(int observed_fd, uint64_t wake_ns);
void pm_map_watcher_free(struct pm_map_watcher *watcher);
// Perf maps that appear in the folder are watched from then on. Both return the descriptor.
int pm_map_watcher_add_folder(struct pm_map_watcher *watcher, int fd);
int pm_map_watcher_add_map(struct pm_map_watcher *watcher, int folder, uint32_t number);
void pm_map_watcher_drop(struct pm_map_watcher *watcher, int fd);
// Watches until the last look.
void pm_map_watcher_run(struct pm_map_watcher *watcher);
// Waits for it to look at every file.
void pm_map_watcher_look(struct pm_map_watcher *watcher, bool is_last);
size_t pm_map_watcher_take(struct pm_map_watcher *watcher, struct pm_size_observation *to, size_t room);

// ---- ELF files (elf_*.c) ----

struct pm_elf;

// NULL if the file is no ELF executable, library or object file. The other descriptors may be -1.
// `mini_debug` is .gnu_debugdata, unpacked, and must outlive the result.
struct pm_elf *pm_elf_open(int fd, int debug_fd, int shared_debug_fd, char *mini_debug, size_t mini_size);
void pm_elf_free(struct pm_elf *elf);
size_t pm_elf_symbol_count(const struct pm_elf *elf);
// Turns a file offset into the address that the file states for it. False if it states none.
bool pm_elf_address(const struct pm_elf *elf, uint64_t offset, uint64_t *address);

// A function, or a PLT entry with the name of its target. `source` is a static function's file, or NULL.
struct pm_symbol {
    const char *name, *source;
    uint64_t start, size;
    uint8_t binding;
    bool is_alias, is_stub;
};

// Each of the next three returns a count. What it has found lasts until any of them is called again.
// The symbols of the code at an address, with the one that perf would show first.
size_t pm_elf_symbols_at(struct pm_elf *elf, uint64_t address, const struct pm_symbol **found);
// The symbols whose names read as this one does when demangled, and any others with the same hash.
size_t pm_elf_namesakes(struct pm_elf *elf, const char *name, const struct pm_symbol **found);
// The static functions that DWARF puts in just this range.
size_t pm_elf_static_functions(struct pm_elf *elf, uint64_t start, uint64_t size, const struct pm_symbol **found);
// How many sequences of the line tables hold an address. Linkers leave one for each function they fold.
size_t pm_elf_line_sequences(struct pm_elf *elf, uint64_t address);

// Which identical functions the tools that made a file can fold into one. GNU ld folds none, but gcc does.
enum pm_folding { PM_FOLDS_STATICS, PM_FOLDS_ANY, PM_FOLDS_AND_DROPS_STATICS };
enum pm_folding pm_elf_folding(const struct pm_elf *elf);

// The global variable at an address that the file states, or NULL.
const char *pm_elf_variable(struct pm_elf *elf, uint64_t address);

// Any of the texts may be NULL. `file` may be relative to `folder`.
struct pm_place {
    const char *function, *folder, *file;
    uint32_t line;
};

// Where in the source an address is: in each inlined function, innermost first, and last in the one
// that has the symbol. They last until the next call.
size_t pm_elf_places(struct pm_elf *elf, uint64_t address, const struct pm_place **places);

// Writes how to unwind from each site, and returns the size. `to` has PM_RULE_SIZE for each.
enum { PM_RULE_SIZE = 164 };
size_t pm_elf_rules(struct pm_elf *elf, const uint64_t *sites, size_t count, uint8_t *to);

// Likewise for generated code, whose sites are addresses. The file has what the process had at the same
// offsets, for this far around each site.
enum { PM_CODE_BEFORE = 4096, PM_CODE_AFTER = 16384 };
size_t pm_generated_rules(int fd, const uint64_t *sites, size_t count, uint8_t *to);

// PM_EVERYTHING has return types too, and Rust's hashes.
enum pm_detail { PM_BARE, PM_PARAMETERS, PM_EVERYTHING };
// NULL if the name is not mangled. It lasts until the next call.
const char *pm_demangle(const char *name, enum pm_detail detail);
bool pm_is_deleting_destructor(const char *name);

// Gives up for good every capability, and root's identity if the process has it.
int pm_drop_privileges(uint32_t uid, uint32_t gid);
