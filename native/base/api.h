// What Python calls in base/: the system calls that its standard library lacks.
//
// In every api.h, a function that returns int gives a negative errno on failure. An object from a
// *_new or *_open belongs to the caller, who ends it with the matching *_free. Descriptors are
// only borrowed. build_ffi.py gives cffi the lines that do not start with '#'.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Returns 0 if two processes share one address space.
int pm_compare_spaces(int pid, int other_pid);

// Writes the words of a file's handle, and returns how many there are.
enum { PM_HANDLE_WORDS = 32 };
int pm_file_handle(const char *path, uint32_t *words);

// Returns the id of the mount that a file was opened through, or 0. It is the unique id, where the
// kernel has those.
uint64_t pm_mount_id(int fd);

int pm_inotify_open(void);
// Returns the watch's number.
int pm_inotify_add(int inotify_fd, const char *path, uint32_t mask);
int pm_inotify_remove(int inotify_fd, int watch);

// Opens the directory of the cgroup with this id, in the hierarchy that `mount_fd` is of.
int pm_cgroup_open(int mount_fd, uint64_t id);

// Permanently gives up every capability, and root's identity if the process has it.
int pm_drop_privileges(uint32_t uid, uint32_t gid);
